"""A figure on the user's canvas. With more sets than colours can tell apart, each set gets small panels."""

from collections.abc import Callable
from functools import partial

from matplotlib.figure import Figure

from anchorlens.visual.canvas import Canvas, drawing_on
from anchorlens.visual.layout import Outline, Picture, add_notes, label_axes, panel_grid
from anchorlens.visual.lettering import shorten
from anchorlens.visual.series import Series, redraw, series_in, split_legend

MOST_SETS = 6


def compose(draw: Callable[[], Figure], canvas: Canvas) -> Figure:
    if len(canvas.sets) > MOST_SETS:
        with drawing_on(Canvas(sets=canvas.sets)):
            whole = draw()
        assert isinstance(whole, Picture)
        if any(len({one.dataset for one in series_in(axes)}) > MOST_SETS for _, axes in whole.outline.panels):
            draw = partial(_small_panels, whole.outline)
        elif not canvas.is_authors:
            return whole
    with drawing_on(canvas):
        return draw()


def _small_panels(outline: Outline) -> Figure:
    """The figure's panels again, once for each set, on the same axes."""
    drawn: list[Series] = [one for _, axes in outline.panels for one in series_in(axes)]
    sets, alone = list(dict.fromkeys(one.dataset for one in drawn)), len(outline.panels) == 1
    pairs = [(name, *panel) for name in sets for panel in outline.panels]
    styles = {one.style.label: one.style for one in drawn if not one.rows}
    figure, panels = panel_grid(
        [shorten(name, 60) + f"\n{title}" * (not alone) for name, title, _ in pairs],
        heading=outline.panels[0][0] if alone else outline.heading,
        legend=split_legend({}, styles if len({one.line for one in styles.values()}) > 1 else {}),
        max_columns=4 if alone else len(outline.panels),
        size=(1.9, 1.6 if any(one.rows for one in drawn) else 1.2),
        share_y=len({axes.get_ylabel() for _, axes in outline.panels}) == 1
        and not any(one.rows for one in drawn),
        beside=1.6 if any(one.rows for one in drawn) else 0.8,
    )
    for axes, (name, _, original) in zip(panels, pairs, strict=True):
        redraw(axes, original, name)
        label_axes(axes, original.get_xlabel(), original.get_ylabel())
    return add_notes(figure, outline.notes)
