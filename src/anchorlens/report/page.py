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
from anchorlens.report.long_example import long_examples
from anchorlens.report.notebook import summary_values
from anchorlens.stats.claims import Claim
from anchorlens.visual.attention import attention_view
from anchorlens.visual.html import Html, pack_json, render, script
from anchorlens.visual.web import library, web_chart
from anchorlens.visual.words import BLOCKED_WORDS

_MOST_BYTES = 9_500_000
_MOST_ATTENTION_BYTES = 1_500_000
_FEWEST_TABLE_BYTES = 1_000_000
_MOST_SKIP_REASONS = 30
_SCRIPTS = ("unpack.js", "address.js", "saving.js", "panels.js", "charts.js", "examples.js", "navigation.js")


def render_report(
    results: Results, *, warnings: Iterable[str] = (), claims: Iterable[Claim[Any]] = ()
) -> str:
    """The whole page. To stay under 10 MB, a very large run's table of examples is shortened and says so."""
    sets = list(results.record["datasets"])
    figures = {}
    for section, exhibits in gallery.exhibits(results).items():
        figures[section] = [_figure(exhibit, sets) for exhibit in exhibits]
    samples = _attention_views(results)
    page_scripts = Html("", scripts=(library(), *map(script, _SCRIPTS)))
    views = sum((view for _, view in samples), page_scripts)
    used_bytes = sum(len(figure["data"]) for section in figures.values() for figure in section)
    used_bytes += len(views.body) + sum(map(len, views.scripts))
    table = pack_examples(results, budget=max(_MOST_BYTES - used_bytes, _FEWEST_TABLE_BYTES))
    settings = _settings(results.record)
    values = summary_values(results, warnings, claims)
    content = render(
        "report.html",
        **values,
        figures=figures,
        blocked=values["terms"](BLOCKED_WORDS[results.block]),
        hides_passage=results.block != "question",
        detectors=results.extras.get("detectors", pd.DataFrame()).to_dict("records"),
        skipped=_skip_counts(results.examples),
        left_out_of_circuits=_skip_counts(_left_out(results, "circuits")),
        left_out_of_further=_skip_counts(_left_out(results, "further")),
        head_checks=_head_checks(results),
        noise_floors=_noise_floors(results.record),
        findings=results.findings.to_dict("records"),
        long_examples=long_examples(results),
        has_tokens=TOKENS in results.extras,
        table=table,
        total=len(results.examples),
        sets=results.examples["dataset"].unique().tolist(),
        first_layer=_initial_layer(results, table.layers),
        samples=samples,
        samples_left_out=len(results.attention) - len(samples),
        settings=settings,
        setting_rows=_setting_rows(settings),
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
    tables = [analysis.left_out(results) for analysis in gallery.analyses_in(results, section)]
    skips = [table for table in tables if table is not None]
    return pd.concat(skips).dropna().drop_duplicates() if skips else pd.DataFrame()


def _head_checks(results: Results) -> list[dict[Any, Any]]:
    if "heads" not in results.extras:
        return []
    checks = head_checks(results.extras["heads"]).to_dict("records")
    return [check | {"circuit": circuit_words(check)} for check in checks]


def _skip_counts(table: pd.DataFrame) -> list[dict[str, Any]]:
    """The set, the reason and the count. Each set's rarest reasons are added up if there are many."""
    if table.empty:
        return []
    counts = []
    for name, reasons in table.groupby("dataset", sort=False, observed=True)["skipped"]:
        by_reason = reasons.dropna().astype(str).value_counts()
        for reason, count in by_reason.iloc[:_MOST_SKIP_REASONS].items():
            counts.append({"dataset": name, "reason": reason, "count": count})
        if rest := by_reason.iloc[_MOST_SKIP_REASONS:].sum():
            counts.append({"dataset": name, "reason": "Other reasons", "count": rest})
    return counts


def _noise_floors(record: Record) -> list[dict[str, Any]]:
    return [
        {"dataset": name} | entry["noise_floor"]
        for name, entry in record["datasets"].items()
        if entry.get("noise_floor")
    ]


def _initial_layer(results: Results, layers: list[int]) -> int | None:
    """The layer that the table of examples opens at: the one most often chosen as the best."""
    if not layers:
        return None
    if not results.scores.empty:
        for layer in results.scores.loc[results.scores["chosen"], "layer"].mode():
            if layer in layers:
                return int(layer)
    return layers[len(layers) // 2]


def _settings(record: Record) -> dict[str, dict[str, str]]:
    model = {key: value for key, value in record["model"].items() if not key.endswith(("signature", "text"))}
    data = {}
    for name, entry in record["datasets"].items():
        for key in ("source", "rows", "hash"):
            data[f"{name}: {key}"] = entry.get(key)
    parts: dict[str, dict[str, Any]] = {
        "Run": {**record["settings"], "format_version": record["format_version"]},
        "Model": model,
        "Data": data,
        "Routes": {step: "; ".join(map(_route, taken)) for step, taken in record.get("routes", {}).items()},
        "Packages": record["packages"],
    }
    settings = {}
    for part, values in parts.items():
        if values:
            settings[part] = {name: _as_text(value) for name, value in values.items()}
    return settings


def _setting_rows(settings: dict[str, dict[str, str]]) -> list[dict[str, str]]:
    rows = []
    for part, values in settings.items():
        for name, value in values.items():
            rows.append({"part": part, "name": name, "value": value})
    return rows


def _route(taken: dict[str, Any]) -> str:
    declined = "".join(f". Not the {name}: {reason}" for name, reason in taken["declined"].items())
    return f"{taken['route']} ({taken['sequences']:,}){declined}"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
