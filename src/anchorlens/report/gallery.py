"""Which figures the report shows, and the sentence that says what each one means."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from anchorlens.analysis import causal, heads
from anchorlens.analysis.sources import BY_LAYER
from anchorlens.analysis.sweeps import KNOCKOUTS, PATCHES
from anchorlens.core.results import Results
from anchorlens.report.runs import (
    causal_panels,
    head_panels,
    knockout_title,
    plot_panels,
    source_panels,
    sweep_panels,
    with_warnings,
)
from anchorlens.stats.tables import split_by
from anchorlens.visual import controls, curves, detectors, experiments
from anchorlens.visual.chart import Chart
from anchorlens.visual.limits import with_limits


class Exhibit(NamedTuple):
    title: str
    meaning: str
    chart: Chart


def blocked_words(results: Results) -> str:
    words = {"question": "the question's key words", "context": "the context"}
    return words.get(results.block, " and ".join(words.values()))


def warned(exhibits: Iterable[Exhibit], results: Results) -> Iterator[Exhibit]:
    return (one._replace(chart=with_warnings(one.chart, results)) for one in exhibits)


def main_figures(results: Results) -> Iterator[Exhibit]:
    panels = [(results.record["model"]["name"], results)]
    yield Exhibit(
        "ΔP against layer",
        "ΔP is how many points of probability the probe's first verdict gains or loses when attention to "
        f"{blocked_words(results)} is blocked. Above 0, the probe grew surer of what it first said. Q-anchored "
        "examples are those whose verdict flips, so the two lines differ by construction: read them with the "
        "controls below.",
        plot_panels(curves.delta_p_chart, panels),
    )
    if BY_LAYER in results.extras:
        yield Exhibit(
            "Where the signal comes from",
            "Our measure, not the paper's. The signal is how much higher the probe scores right answers than wrong "
            "ones. The answer's share is what is left of it after another example's question, and the question's "
            "is what is left with another example's answer. The rest needs both: it is their match. Knockout "
            "should remove about the question's share plus the match's.",
            source_panels(panels),
        )
    yield Exhibit(
        "Answer accuracy against layer",
        "How often the model's original answer was right in each group. A solid line above its dashed one "
        "means that Q-anchored examples are those that the model more often gets right.",
        plot_panels(curves.accuracy_chart, panels),
    )


def control_figures(results: Results) -> Iterator[Exhibit]:
    if results.curves.empty:
        return
    knockout = knockout_title(results)
    flip_rates = controls.flip_rates_chart(results.curves, knockout)
    if results.block == "question":
        yield Exhibit(
            "Question knockout against random knockout",
            "The key words matter only if blocking them flips more verdicts, and moves ΔP further, than "
            "blocking other tokens of the question. These lines hold all examples, also those with too few others.",
            flip_rates,
        )
        yield Exhibit(
            "ΔP grouped by random flips",
            "The main figure again, with random tokens blocked and the groups made from those flips. Any gap "
            "between these lines shows what grouping by flips does on its own.",
            _grouped_by_random(results),
        )
    else:
        yield Exhibit(
            knockout, "How many verdicts it flips, and how far it moves ΔP over all examples.", flip_rates
        )
    yield Exhibit(
        "Split by what the probe first said",
        "The examples that the probe called right before knockout, apart from those that it called wrong, whether or "
        "not it was correct. If nearly all flips are in one group, “Q-anchored” mostly restates that first verdict. "
        "An accuracy gap that remains within a group is not explained by it.",
        controls.by_verdict_chart(results.curves),
    )
    for name, plot, title, meaning in [
        (
            "auc",
            controls.auc_chart,
            "Does the probe read correctness?",
            "Held-out AUC, where 0.5 is chance. A baseline near the probe means that the kind of question, "
            "the answer's wording or the token probabilities predict correctness about as well. “Within relation” "
            "compares only questions of one kind. A probe that is trained on shuffled labels should be at chance.",
        ),
        (
            "agreement",
            controls.agreement_chart,
            "Are pathway labels stable?",
            "How often an example keeps its pathway at the next layer, and under a probe with another seed, which "
            "splits the training examples differently. Cohen's κ is 1 for always, and 0 for as often as by chance.",
        ),
        (
            "knowledge",
            controls.knowledge_chart,
            "Knowledge by pathway",
            "The paper finds that Q-anchored examples lie within the model's knowledge: more often right, "
            "and about more popular subjects.",
        ),
        (
            "self_awareness",
            controls.self_awareness_chart,
            "Self-awareness",
            "How well a second probe predicts the pathway from the clean pass. It shows something new only "
            "where it beats the plain probe's score.",
        ),
    ]:
        if name in results.controls:
            table = results.controls[name]
            if "n" not in table:  # it counts every usable example
                table = table.assign(n=table["dataset"].map(results.overview.set_index("dataset")["used"]))
            yield Exhibit(title, meaning, plot(table))


def further_figures(results: Results) -> Iterator[Exhibit]:
    """The user's interventions and the detectors."""
    for name, entry in results.interventions.items():
        counts = [
            f"{dataset}: {about['examples']:,} examples"
            + "".join(f", {n:,} skipped ({why})" for why, n in about["skipped"].items())
            for dataset, about in entry["datasets"].items()
        ]
        meaning = f"{entry['label']}. The pathways are those of {knockout_title(results).lower()}. {'. '.join(counts)}."
        yield Exhibit(name, meaning, experiments.intervention_chart(results.curves, name, entry["label"]))
    extras: list[tuple[str, Callable[..., Chart], str, str]] = [
        (
            "detectors",
            detectors.detectors_chart,
            "Hallucination detectors",
            "Held-out AUC on the same folds. A detector beats the plain probe only where the interval of "
            "its gain lies wholly above 0.",
        ),
        (
            "transfer",
            detectors.transfer_chart,
            "Transfer between sets",
            "AUC of a detector trained on one set and tested on another, where 0.5 is chance.",
        ),
    ]
    for name, plot, title, meaning in extras:
        if name in results.extras:
            yield Exhibit(title, meaning, plot(results.extras[name]))


def circuit_figures(results: Results) -> Iterator[Exhibit]:
    """The sweeps, the heads and the causal traces."""
    extras = results.extras
    for sweep, name, meaning in [
        (
            PATCHES,
            "Activation patching",
            "One layer's activation is replaced at one span, which is a group of tokens such as the question's key "
            "words. A donor is another example that supplies the new values. Where a line leaves 0, the span carries "
            "something that the probe or the answer uses. A ceiling overwrites the very token that the probe reads.",
        ),
        (
            KNOCKOUTS,
            "Knockout by layer",
            "Attention to a span is blocked in one layer, or in a window of layers. Where a line leaves 0, those "
            "layers move something from the span that the others do not make up for.",
        ),
    ]:
        if sweep.table in extras:
            chart = sweep_panels(sweep, [("", results, extras[sweep.table])])
            yield Exhibit(name, f"{meaning} A set's lines in one panel are on the same examples.", chart)
    has_heads = extras.keys() >= {heads.HEADS, heads.SCORES}
    for key, rows in split_by(extras[heads.HEADS], heads.CIRCUIT) if has_heads else ():
        scores = extras[heads.SCORES].merge(rows[list(heads.KEYS)].drop_duplicates())
        yield Exhibit(
            f"Heads that carry {heads.circuit_words(key)}",
            "Each cell is one head's part of the full knockout's effect on the score's logit, or log-odds. "
            "Red lowers the score. Head 12.3 is head 3 of layer 12. The lines check the map: the top heads are "
            "chosen on half of the examples, and knocked out together in the other half. At 1 they do as much "
            "as all heads. They can do more, because some heads push the other way.",
            head_panels(results, {heads.HEADS: rows, heads.SCORES: scores}),
        )
    if causal.MEANS in extras:
        yield Exhibit(
            "Causal trace",
            "Noise on the subject lowers the probability. Then one token's clean activation is put back. Blue cells "
            "are the tokens and layers where that brings the probability back. Each panel has its own scale.",
            causal_panels(results, extras[causal.MEANS]),
        )


def _grouped_by_random(results: Results) -> Chart:
    """The control's axis reaches as deep as the main figure's curves, or a small gap would look as large."""
    panels = [(results.record["model"]["name"], results.curves)]
    chart = with_limits(curves.delta_p_chart(panels, condition="random", grouped_by="random"))
    (panel,) = chart.panels
    bottom, top = panel.y.limits
    assert bottom is not None
    main = curves.select(results.curves, "knockout")["delta_p"].dropna().tolist()
    deeper = replace(panel.y, limits=(min([bottom, *main]), top))
    return replace(chart, panels=[replace(panel, y=deeper)])
