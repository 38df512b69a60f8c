"""Labels and reasons that the charts of several analyses share."""

FLIP_RATE = "Verdicts flipped (%)"
ACCURACY = "Answer accuracy (%)"
ANSWER_CHANGE = "Change in the answer's\nprobability (points)"
SITE_NAMES = {"resid_post": "Residual stream", "attn_out": "Attention output", "mlp_out": "MLP output"}

NO_PROBE = "No data set has a probe. A probe needs enough right answers and enough wrong ones."
TOO_SMALL = "Every group is too small to estimate. Use more questions."
NOT_RUN = "This run has no results for this experiment."
