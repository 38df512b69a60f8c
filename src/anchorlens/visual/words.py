"""Labels and reasons that the charts of several analyses share."""

FLIP_RATE = "Verdicts flipped (%)"
ACCURACY = "Answer accuracy (%)"
ANSWER_CHANGE = "Change in the answer's\nprobability (points)"
SITE_NAMES = {"resid_post": "Residual stream", "attn_out": "Attention output", "mlp_out": "MLP output"}
KNOCKOUT_NAMES = {  # by what a run blocks, like the next
    "question": "Question knockout",
    "context": "Context knockout",
    "both": "Question and context knockout",
}
BLOCKED_WORDS = {
    "question": "the question's key words",
    "context": "the context",
    "both": "the question's key words and the context",
}

NO_PROBE = "No data set has a probe. A probe needs enough right answers and enough wrong ones."
TOO_SMALL = "Every group is too small to estimate. Use more questions."
NOT_RUN = "This run has no results for this experiment."
