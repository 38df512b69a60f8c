"""Knockout and activation patching by layer, head and token: over a data set, and for one prompt."""
