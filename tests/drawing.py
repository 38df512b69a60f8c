"""What a figure really shows."""

from anchorlens.visual.canvas import Canvas
from anchorlens.visual.drawing import draw


def figure_of(chart):
    return draw(chart, Canvas())


def drawn(axes, label):
    """The heights of the one line with this label."""
    (line,) = [line for line in axes.lines if line.get_label() == label]
    return line.get_ydata()


def has_data(figure):
    """False for the placeholder that says why there are no results, and for a figure of empty panels."""
    return any(
        axes.images or any(not line.get_label().startswith("_") for line in axes.lines)
        for axes in figure.axes
    )
