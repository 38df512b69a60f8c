"""Tables and arrays in, pictures out: figures, attention views and the report. No model is needed."""
