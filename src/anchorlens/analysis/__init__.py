"""Tables in, tables out: pathways, curves, intervals, controls and findings. Needs no model and no torch."""
