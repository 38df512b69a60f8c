"""The report of a run: one HTML file that needs no network."""

import json
from collections.abc import Iterable
from typing import Any

import pandas as pd
from markupsafe import Markup

from anchorlens.core.example import from_table
from anchorlens.core.results import TOKENS, AttentionSample, Record, Results
from anchorlens.patching.heads import circuit_words, head_checks
from anchorlens.pipeline.analysis import Exhibit, Section
from anchorlens.report import gallery
from anchorlens.report.example_table import pack_examples
from anchorlens.report.notebook import summary_values
from anchorlens.report.verdict import conclusions, evidence
from anchorlens.stats.claims import Claim
from anchorlens.visual.attention import attention_view
from anchorlens.visual.html import Html, pack_json, render, script
from anchorlens.visual.web import library, web_chart
from anchorlens.visual.words import BLOCKED_WORDS

_MOST_BYTES = 9_500_000
_MOST_ATTENTION_BYTES = 1_500_000
_FEWEST_TABLE_BYTES = 1_000_000
_MOST_SKIP_REASONS = 30
_SCRIPTS = ("unpack.js", "address.js", "saving.js", "panels.js", "charts.js", "examples.js")


def render_report(
    results: Results, *, warnings: Iterable[str] = (), claims: Iterable[Claim[Any]] = ()
) -> str:
    """The whole page. To stay under 10 MB, a very large run's table of examples is shortened and says so."""
    sets = results.record["datasets"]
    figures = {
        section: [_figure(exhibit, list(sets)) for exhibit in exhibits]
        for section, exhibits in gallery.exhibits(results).items()
    }
    samples = _attention_views(results)
    views = sum((view for _, view in samples), Html("", scripts=(library(), *map(script, _SCRIPTS))))
    used_bytes = sum(len(figure["data"]) for section in figures.values() for figure in section)
    used_bytes += len(views.body) + sum(map(len, views.scripts))
    table = pack_examples(results, budget=max(_MOST_BYTES - used_bytes, _FEWEST_TABLE_BYTES))
    settings = _settings(results.record)
    values = summary_values(results, warnings, claims)
    content = render(
        "report.html",
        **values,
        figures=figures,
        blocked=BLOCKED_WORDS[results.block],
        detectors=results.extras.get("detectors", pd.DataFrame()).to_dict("records"),
        skipped=_skip_counts(results.examples),
        left_out_of_circuits=_skip_counts(_left_out(results, "circuits")),
        left_out_of_further=_skip_counts(_left_out(results, "further")),
        head_checks=_head_checks(results),
        noise_floors=[
            {"dataset": name} | about["noise_floor"]
            for name, about in sets.items()
            if about.get("noise_floor")
        ],
        conclusions=conclusions(results),
        evidence=evidence(results),
        findings=results.findings.to_dict("records"),
        has_tokens=TOKENS in results.extras,
        table=table,
        total=len(results.examples),
        sets=results.examples["dataset"].unique().tolist(),
        first_layer=_opening_layer(results, table.layers),
        samples=samples,
        samples_left_out=len(results.attention) - len(samples),
        settings=settings,
        setting_rows=[
            {"part": part, "name": name, "value": value}
            for part, own in settings.items()
            for name, value in own.items()
        ],
    )
    page = Html(content, scripts=views.scripts)
    return render("page.html", title=f"anchorlens report: {values['model']}", content=Markup(str(page)))


def _figure(exhibit: Exhibit, sets: list[str]) -> dict[str, str]:
    return {
        "title": exhibit.title,
        "meaning": exhibit.caption,
        "data": pack_json(web_chart(exhibit.chart, sets)),
    }


def _attention_views(results: Results) -> list[tuple[AttentionSample, Html]]:
    sampled_rows = results.examples[results.examples["id"].isin([sample.id for sample in results.attention])]
    examples = {(example.dataset, example.id): example for example in from_table(sampled_rows)}
    views = []
    size = 0
    for sample in results.attention:
        first = shared = 0
        if example := examples.get((sample.dataset, sample.id)):
            # A sample holds only the last tokens of a long example.
            first = max(example.answer_positions) + 1 - len(sample.tokens)
            shared = max(example.own_start() - first, 0)
        view = attention_view(
            sample.tokens,
            sample.clean,
            sample.knocked_out,
            question_positions=sample.question_positions,
            answer_positions=sample.answer_positions,
            layer=sample.layer,
            heads=sample.heads,
            blocks_context=results.block != "question",
            model=results.record["model"]["name"],
            chosen=f"the {len(sample.heads)} of this layer that attend most from the answer to the blocked tokens",
            shared=shared,
            first=first,
        )
        if size + len(view.body) <= _MOST_ATTENTION_BYTES:
            size += len(view.body)
            views.append((sample, view))
    return views


def _left_out(results: Results, section: Section) -> pd.DataFrame:
    """The examples that an analysis of this section skipped, once for each reason."""
    columns = ["dataset", "id", "skipped"]
    tables = [
        results.extras.get(analysis.first_table()) for analysis in gallery.analyses_in(results, section)
    ]
    skips = [table[columns] for table in tables if table is not None and set(columns) <= set(table)]
    return pd.concat(skips).dropna().drop_duplicates() if skips else pd.DataFrame()


def _head_checks(results: Results) -> list[dict[Any, Any]]:
    if "heads" not in results.extras:
        return []
    checks = head_checks(results.extras["heads"]).to_dict("records")
    return [check | {"circuit": circuit_words(check)} for check in checks]


def _skip_counts(table: pd.DataFrame) -> list[dict[str, Any]]:
    """The set, the reason and the count. Each set's rarest reasons are added up if there are many."""
    counts = []
    for name, reasons in (
        [] if table.empty else table.groupby("dataset", sort=False, observed=True)["skipped"]
    ):
        by_reason = reasons.dropna().astype(str).value_counts()
        counts += [(name, reason, count) for reason, count in by_reason.iloc[:_MOST_SKIP_REASONS].items()]
        if rest := by_reason.iloc[_MOST_SKIP_REASONS:].sum():
            counts.append((name, "Other reasons", rest))
    return [dict(zip(("dataset", "reason", "count"), row, strict=True)) for row in counts]


def _opening_layer(results: Results, layers: list[int]) -> int | None:
    """The layer that the table of examples opens at: the one most often chosen as the best."""
    if not layers:
        return None
    chosen = [] if results.scores.empty else results.scores.loc[results.scores["chosen"], "layer"].mode()
    return next((int(layer) for layer in chosen if layer in layers), layers[len(layers) // 2])


def _settings(record: Record) -> dict[str, dict[str, str]]:
    groups: dict[str, dict[str, Any]] = {
        "Run": {**record["settings"], "format_version": record["format_version"]},
        "Model": {
            key: value for key, value in record["model"].items() if not key.endswith(("signature", "text"))
        },
        "Data": {
            f"{name}: {key}": about.get(key)
            for name, about in record["datasets"].items()
            for key in ["source", "rows", "hash"]
        },
        "Routes": {step: "; ".join(map(_route, taken)) for step, taken in record.get("routes", {}).items()},
        "Packages": record["packages"],
    }
    return {
        title: {key: _as_text(value) for key, value in group.items()}
        for title, group in groups.items()
        if group
    }


def _route(taken: dict[str, Any]) -> str:
    declined = "".join(f". Not the {name}: {reason}" for name, reason in taken["declined"].items())
    return f"{taken['route']} ({taken['sequences']:,}){declined}"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
