"""What users call: `run`, `load`, `Study`, `Trace` and the plots. The package exports these names."""
