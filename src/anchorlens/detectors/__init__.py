"""Hallucination detectors: fitted inside the training folds, compared on the held-out ones, and saved."""
