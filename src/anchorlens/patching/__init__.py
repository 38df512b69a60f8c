"""Knockout and activation patching, layer by layer: over a data set, and for one prompt."""
