"""Labels and reasons that the charts of several analyses share."""

from anchorlens.core.errors import IN_SHELL

DELTA_P = "ΔP (points)"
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
    "context": "the passage",
    "both": "the question's key words and the passage",
}

NO_PROBE = "No data set has a probe. A probe needs enough right answers and enough wrong ones."
TOO_SMALL = "Every group is too small to estimate. Use more questions."

_UNDER_EXPERIMENT = ("token_patch", "answer_only", "saliency", "idk")  # in a shell, these share one command


def call_for(analysis: str) -> str:
    """What adds an analysis's results to a run: a call, or in a shell a command."""
    if not IN_SHELL.get():
        return f"study.{analysis}()"
    command = analysis.replace("_", "-")
    if analysis in _UNDER_EXPERIMENT:
        return f"`anchorlens experiment DIR {command}`"
    return f"`anchorlens {command} DIR`"


def what_to_run(analysis: str) -> str:
    return f"Run {call_for(analysis)} first."


def not_run(analysis: str) -> str:
    return f"This run has no results for this experiment. {what_to_run(analysis)}"
