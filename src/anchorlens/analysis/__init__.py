"""The analyses that read a run: its curves, controls and claims, the sources, and the paper's other experiments."""
