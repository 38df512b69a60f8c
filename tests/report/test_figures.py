"""Each figure can be read alone: it says what it leaves out, defines its names, and stands once in the report."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from drawing import figure_of
from matplotlib.colors import to_rgb
from tiny import FORMAT_1
from visual.synthetic import SETS, make_curves, make_results, product

import anchorlens as al
from anchorlens.analysis.curves import chart_of_runs, delta_p_chart
from anchorlens.api.plotting import PlotOptions, plot_runs
from anchorlens.core.errors import IN_SHELL
from anchorlens.detectors.compare import detectors_chart, transfer_chart
from anchorlens.detectors.registry import METHODS
from anchorlens.patching.anchored_patching import PatchSweep
from anchorlens.patching.heads import head_curves, heads_chart
from anchorlens.report import gallery
from anchorlens.report.page import render_report
from anchorlens.visual.absences import with_missing_sets
from anchorlens.visual.colours import colours_of
from anchorlens.visual.web import web_chart

RESULTS = make_results(extras=True)
PATCHES = RESULTS.extras["patches"]


def lacking_probe(results, name):
    entries = results.record["datasets"] | {name: {"no_probe": "Too few."}}
    curves = results.curves[results.curves["dataset"] != name]
    return replace(results, record=results.record | {"datasets": entries}, curves=curves)


def with_tables(**tables):
    return replace(RESULTS, extras=RESULTS.extras | tables)


def exhibits(results):
    return {exhibit.title: exhibit for section in gallery.exhibits(results).values() for exhibit in section}


def keys(figure):
    return [text.get_text() for text in figure.legends[0].get_texts() if text.get_text().strip()]


def under(figure):
    return " ".join(text.get_text().replace("\n", " ") for text in figure.texts)


def least_distance(colours):
    return min(np.linalg.norm(np.subtract(to_rgb(a), to_rgb(b))) for a, b in combinations(colours, 2))


def test_every_figure_of_the_report_names_a_set_with_no_probe():
    results = lacking_probe(RESULTS, "NQ")
    charts = [exhibit.chart for exhibit in exhibits(results).values()] + [*gallery.pictures(results).values()]
    for chart in charts:
        assert sum(note.startswith("NQ: not drawn, as it has no probe") for note in chart.notes) == 1
    assert not any(exhibit.chart.notes for exhibit in exhibits(RESULTS).values())


def test_a_figure_that_reads_no_probe_does_not_blame_one():
    results = lacking_probe(with_tables(patches=PATCHES[PATCHES["readout"] == "answer"]), "NQ")
    assert not exhibits(results)["Activation patching"].chart.notes


def test_a_set_that_one_of_several_runs_lacks_is_named_with_that_run():
    runs = [("large", make_results(SETS[:3])), ("small", lacking_probe(RESULTS, "TriviaQA"))]
    no_probe, not_run = with_missing_sets(chart_of_runs(delta_p_chart, runs), runs).notes
    assert no_probe.startswith("small, TriviaQA: not drawn, as it has no probe")
    assert not_run.startswith("small, HotpotQA: not drawn")


def test_a_set_with_no_estimate_has_no_key_and_a_missing_line_is_named():
    curves = make_curves(SETS[:3])
    is_tiny = curves.eval("dataset == 'PopQA' or (dataset == 'TriviaQA' and pathway == 'Q')")
    chart = delta_p_chart([("model", curves.assign(delta_p=curves["delta_p"].mask(is_tiny)))])
    figure = figure_of(chart)
    assert keys(figure) == [f"{pathway}-Anchored ({name})" for name in SETS[1:3] for pathway in "QA"]
    note = "PopQA, Q-Anchored (TriviaQA): not drawn, as there are too few examples."
    assert [under(figure)] == web_chart(chart, SETS)["notes"] == [note]


def test_any_four_neighbours_among_many_sets_look_different():
    names = [f"set {number:02}" for number in range(40)]
    colours = list(colours_of(delta_p_chart([("model", make_curves(names[:1]))]), names).values())
    assert len(set(colours)) == 40
    assert min(least_distance(colours[start : start + 4]) for start in range(37)) > 0.2


def test_the_groups_of_a_chosen_set_get_the_first_colours():
    results = al.load(FORMAT_1.parent / "a07340d" / "run")._state.results
    # The other set has eight groups, whose names come first.
    examples = results.examples
    by = pd.Series(np.where(examples["dataset"] == "Given", examples.index % 2, examples.index % 8), name="k")
    options = PlotOptions(by=by, datasets="Given")
    figure = plot_runs(lambda runs: chart_of_runs(delta_p_chart, runs), [("model", results)], options)
    colours = {line.get_color() for line in figure.axes[0].lines if "Given" in line.get_label()}
    assert colours == {"#0072b2", "#d55e00"}


def test_no_panel_stands_twice_in_the_report():
    seen = {}
    for title, exhibit in exhibits(RESULTS).items():
        for panel in exhibit.chart.panels:
            if panel.y.label in ("Answer accuracy (%)", "Questions refused (%)", "Mean log₁₀ popularity"):
                seen.setdefault(panel.y.label, set()).add(title)
    assert seen == {
        "Answer accuracy (%)": {"Answer accuracy against layer", "Split by what the probe first said"},
        "Questions refused (%)": {"“I don't know”"},
        "Mean log₁₀ popularity": {"Popularity by pathway"},
    }
    knowledge = RESULTS.controls["knowledge"].query("measure == 'accuracy'")
    plain = with_tables(transfer=RESULTS.extras["transfer"].query("trained_on == tested_on == 'PopQA'"))
    plain = replace(plain, controls=plain.controls | {"knowledge": knowledge})
    assert exhibits(RESULTS).keys() - exhibits(plain).keys() == {
        "Popularity by pathway",
        "Transfer between sets",
    }


def test_a_sweep_names_its_only_span_and_explains_only_what_it_draws():
    [both] = PatchSweep.exhibits(RESULTS)
    assert both.chart.definitions == ["A ceiling overwrites the very token that the probe reads."]
    assert "donor" in both.caption and "same examples" in both.caption
    [alone] = PatchSweep.exhibits(
        with_tables(patches=PATCHES.query("span == 'question'").assign(source="zero"))
    )
    assert all("Question patch" in panel.title for panel in alone.chart.panels)
    assert not any(word in repr(alone) for word in ("ceiling", "donor", "same examples"))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("opposing", "named"), [([4, 0.5], "1.1"), ([3, 4], "1.2, 1.1"), ([1, 0.5], None)])
def test_a_map_names_the_larger_heads_of_the_other_sign(sign, opposing, named):
    circuit = {"dataset": "d", "span": "subject", "queries": "all", "readout": "answer", "read_layer": 1}
    heads = product(layer=range(2), head=range(3)).assign(**circuit, verdict="all", n=9)
    heads["effect"] = sign * np.array([-2, -5, -3, -1, *opposing])
    no_curves = head_curves(heads.assign(skipped="too few"))
    title = heads_chart("model", heads, no_curves).panels[0].title
    top, _, larger = title.partition("\nLarger, but the other way:\n")
    assert top.endswith("Top heads: 0.1, 0.2, 0.0")
    assert (larger or None) == named


def test_the_figures_define_each_detector_that_they_show():
    assert all(method.meaning for method in METHODS.values())
    for chart in (detectors_chart(RESULTS.extras["detectors"]), transfer_chart(RESULTS.extras["transfer"])):
        text = under(figure_of(chart))
        assert "mixture: a probe for each pathway" in text and "reweighting" not in text


def test_a_plot_whose_experiment_has_not_run_says_what_to_run():
    study = al.load(FORMAT_1 / "run")
    results = study._state.results
    study._state.results = replace(
        results, extras={}, effects=results.effects.query("condition == 'knockout'")
    )
    with pytest.raises(al.AnchorlensError, match=r"Run study.detect\(\) first"):
        study.plot_control("transfer")
    with pytest.raises(al.AnchorlensError, match=r"Run study.saliency\(...\).plot\(\)"):
        study.plot_control("saliency")
    with pytest.raises(al.AnchorlensError, match=r"Run patch first, with study.patch\(\)"):
        al.plot_patch(study)
    assert "Run study.sources() first" in al.plot_sources(study).axes[0].texts[0].get_text().replace(
        "\n", " "
    )

    def advice():
        return delta_p_chart([("model", make_curves())], condition="token_patch_subject").panels[0].why_empty

    assert advice().endswith("Run study.token_patch() first.")
    token = IN_SHELL.set(True)
    try:
        assert advice().endswith("Run `anchorlens experiment DIR token-patch` first.")
    finally:
        IN_SHELL.reset(token)


@pytest.mark.full
def test_the_page_draws_what_the_charts_say(tmp_path, open_page):
    results = lacking_probe(with_tables(patches=PATCHES.query("span == 'question'")), "NQ")
    path = tmp_path / "report.html"
    path.write_text(render_report(results), encoding="utf-8")
    page = open_page(path)
    for heading in page.locator("summary h2").all():
        heading.click()

    def text_of(title):
        figure = page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))
        figure.scroll_into_view_if_needed()
        figure.locator(".al-panel svg").first.wait_for()
        return figure.locator(".al-figure").text_content(), figure.locator(".al-legend").text_content()

    text, legend = text_of("ΔP against layer")
    assert "ΔP (points)" in text and "NQ: not drawn" in text and "NQ" not in legend
    assert "Question patch" in text_of("Activation patching")[1]
    text, _ = text_of("Transfer between sets")
    assert "Trained on" in text and "mixture: a probe for each pathway" in text
