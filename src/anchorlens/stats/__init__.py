"""Estimates, intervals and tables. Arrays and tables go in and come out, with no model and no pictures."""
