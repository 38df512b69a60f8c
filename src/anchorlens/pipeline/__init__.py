"""A run, from questions to a finished folder."""
