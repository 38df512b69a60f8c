"""What a figure really shows."""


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
