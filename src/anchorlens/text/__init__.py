"""Prompts, spans and grading. Nothing here needs torch."""
