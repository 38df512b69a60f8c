"""Figures and views. No model is needed.

A figure is a `Chart` (chart.py), built from tables with the helpers of building.py. Matplotlib draws it
(drawing.py), and so does the report's script (web.py).
"""
