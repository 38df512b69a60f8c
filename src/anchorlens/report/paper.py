"""A run as a paper needs it: a table in LaTeX, and a paragraph of methods."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping

import pandas as pd

from anchorlens.analysis.context_sources import CONTEXT_LATER, sources_of
from anchorlens.analysis.sources import LATER, SOURCES
from anchorlens.analysis.subsets import only
from anchorlens.core.example import SENTENCE, STATEMENT, kinds_of
from anchorlens.core.results import Results
from anchorlens.core.settings import Settings
from anchorlens.data.cells import text as cell_text
from anchorlens.data.edits import LEFT_OUT, TEXTS
from anchorlens.models.wording import model_details
from anchorlens.pipeline.correction_log import Change, History
from anchorlens.pipeline.given_probes import given_probes_in_brief, layers_in_words
from anchorlens.pipeline.probe_warnings import below_chance, weak_probes
from anchorlens.report.verdict import later_aucs
from anchorlens.stats.intervals import N_DRAWS
from anchorlens.stats.tables import usable
from anchorlens.visual.terms import terms_of

_OURS = "(our choice)"
_ESCAPES = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
}
# What pdfLaTeX has with no package: these letters, and Latin ones under these accents.
_LETTERS = "ßøØłŁæÆœŒ"
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030c\u0327"
_CUT_WORDS = {"answer": "the exact answer", "response": "the start of the response"}
_TABLE = r"""\begin{table*}
\centering\footnotesize\setlength{\tabcolsep}{3pt}
\caption{%s}
\label{%s}\smallskip
\begin{tabular}{%s}
\hline
%s
\hline
%s
\hline
\end{tabular}
\end{table*}
"""
_BLOCKED = {
    "question": "the exact question tokens",
    "context": "the passage's tokens",
    "both": "the exact question tokens and the passage",
}
_MODES = {
    "mask": "masked before the softmax",
    "zero": "zeroed after the softmax, without renormalising",
}
_SITES = {
    "resid_post": "the residual stream after the layer",
    "attn_out": "the layer's attention output",
    "mlp_out": "the layer's MLP output",
}
_POSITIONS = {
    "answer": "the last exact answer token",
    "before_answer": "the token before the exact answer",
    "last": "the response's last token",
    "mean": "the exact answer tokens, as their mean",
}
_LABELLERS = {
    "rules": "assigned by rule-based matching against the gold answers",
    "given": "supplied with the data",
}
_FINDERS = {"rules": "by rules", "given": "as supplied"}
_CORRECTED = {
    "question": "the question",
    "context": "the context",
    "choices": "the choices",
    "answers": "the gold answers",
    "correct": "the label",
    "answer": "the exact answer",
    "subject": "the subject",
    "property": "the property",
    "question_positions": "the exact question tokens",
    "subject_positions": "the subject's tokens",
    "property_positions": "the property's tokens",
    "answer_positions": "the exact answer tokens",
    "relation": "the relation",
    "popularity": "the popularity",
    "fold_group": "the group that stays in one fold",
}


def latex_table(results: Results) -> str:
    sources = sources_of(results)
    source_names = [source.replace("question", sources.part) for source in SOURCES]
    means = sources.later_shares(results)
    shares = means.set_index(["dataset", "source"])
    header = ["Data set", "$n$", "Right", "AUC", "Flips", "Random"]
    has_shares = len(means) > 0
    if has_shares:
        header += [source.capitalize() for source in source_names]
    caveats = marked_caveats(results)
    lines = [header]
    for row in results.overview.itertuples():
        marks = "".join(mark for mark, (names, _) in caveats.items() if row.dataset in names)
        cells = [f"{{{escaped(row.dataset)}}}{marks}", f"{row.used:,}", latex_number(row.accuracy, 1)]
        cells += [
            latex_number(row.probe_auc, 2),
            latex_number(row.flip_rate, 1),
            latex_number(row.random_flip_rate, 1),
        ]
        if not has_shares:
            lines.append(cells)
            continue
        set_shares = shares.reindex([(row.dataset, source) for source in source_names])
        lines.append(cells + [latex_number(share, 2) for share in set_shares["share"]])
        if set_shares["share"].notna().any():
            intervals = map(latex_interval, set_shares["low"], set_shares["high"])
            lines.append([""] * len(cells) + list(intervals))
    name = escaped(results.record["model"]["name"])
    flip = f"of verdicts that flip in the later half of the layers when {terms_of(results)(_BLOCKED[results.block])}"
    caption = [
        f"{name}. Right is the percentage of right answers among the $n$ usable examples.",
        auc_meaning([results]),
        *_later_aucs(results),
    ]
    if len(with_skips := results.overview.query("skipped > 0")):
        of_all = [
            f"{row.accuracy_of_all:.1f}% of {row.rows:,} ({row.dataset})" for row in with_skips.itertuples()
        ]
        caption.insert(1, escaped(f"Among all rows asked it is {', '.join(of_all)}."))
    if results.block == "question":
        caption.append(f"Flips and Random are the percentages {flip}, or random tokens, are knocked out.")
    elif results.has_random_control:
        caption.append(
            f"Flips and Random are the percentages {flip}, or a shuffled copy of them, are knocked out."
        )
    else:
        caption.append(f"Flips is the percentage {flip} are knocked out. That has no random control.")
    if has_shares:
        caption.append(
            r"The last three columns are the shares of the signal in those layers, with 95\% intervals."
        )
    caption += map(escaped, given_probes_in_brief(results))
    if supplied := with_supplied_responses(results):
        caption.append(f"Responses were supplied, wholly or in part, for {escaped(', '.join(supplied))}.")
    caption += [f"{mark}{meaning}" for mark, (names, meaning) in caveats.items() if names]
    return table_of(lines, caption, label="tab:anchorlens")


def auc_meaning(runs: Iterable[Results]) -> str:
    """Nothing shows that a user's own directions never saw the rows."""
    if any(results.has_given_directions for results in runs):
        return "AUC is the probe's, at its best layer."
    return "AUC is the probe's, held out, at its best layer."


def _later_aucs(results: Results) -> Iterator[str]:
    """The number that the summary quotes, and that a dagger rests on."""
    aucs = [
        f"{latex_number(auc.value, 2)} [{latex_number(auc.low, 2)}, {latex_number(auc.high, 2)}] ({escaped(name)})"
        for name, auc in later_aucs(results).items()
    ]
    if aucs:
        yield rf"Its mean over the later half of the layers, with a 95\% interval, is {', '.join(aucs)}."


def table_of(lines: list[list[str]], caption: list[str], *, label: str, n_text_columns: int = 1) -> str:
    """The first line is the header. The cells and the caption's sentences are LaTeX already."""
    header, *body = [" & ".join(cells) + r" \\" for cells in lines]
    alignments = "l" * n_text_columns + "r" * (len(lines[0]) - n_text_columns)
    return _TABLE % (" ".join(caption), label, alignments, header, "\n".join(body))


def marked_caveats(results: Results) -> dict[str, tuple[Collection[str], str]]:
    """For each footnote mark, the sets that get it and what it means."""
    return {
        r"$^\dagger$": (
            weak_probes(results),
            "Over the later half of the layers, the probe is weak or not clearly above chance.",
        ),
        r"$^\S$": (below_chance(results), "At some layer the probe is below chance."),
        r"$^\ddagger$": (
            sources_of(results).confounded(results),
            "The answer's share does not separate it from the match.",
        ),
        r"$^\ast$": (_partly_measured(results), "The shares rest on fewer than nine in ten of the examples."),
    }


def with_supplied_responses(results: Results) -> list[str]:
    """The sets whose accuracy may not be the model's."""
    history = History(results)
    replaced = {change.dataset for change in _replaced(history)}
    names = []
    for name, entry in results.record["datasets"].items():
        is_retokenized = results.examples.loc[results.examples["dataset"] == name, "retokenized"].any()
        if entry.get("supplied") or is_retokenized or name in replaced:
            names.append(name)
    return names


def _partly_measured(results: Results) -> list[str]:
    means = sources_of(results).later_shares(results)
    if means.empty:
        return []
    used = means["dataset"].map(results.overview.set_index("dataset")["used"])
    return means.loc[means["share"].notna() & (means["n"] < 0.9 * used), "dataset"].unique().tolist()


def escaped(text: object) -> str:
    """Text as it is. Other scripts need XeLaTeX or LuaLaTeX and a font; pdfLaTeX prints their code points."""
    tidy = unicodedata.normalize("NFC", re.sub(r"[\s\x00-\x1f\x7f]+", " ", str(text)))
    latex = "".join(map(_escaped_char, tidy))
    return re.sub(r"-(?=-)", "-{}", latex)  # or two hyphens would become a dash


def _escaped_char(char: str) -> str:
    base, *marks = list(unicodedata.normalize("NFD", char))
    is_accented_latin = char < "\u0180" and base.isascii() and set(marks) <= set(_ACCENTS)
    if char.isascii() or char in _LETTERS or is_accented_latin:
        return _ESCAPES.get(char, char)
    return rf"\ifdefined\Umathchar {char}\else(U+{ord(char):04X})\fi{{}}"


def latex_interval(low: float, high: float, digits: int = 2) -> str:
    return rf"{{\scriptsize [{latex_number(low, digits)}, {latex_number(high, digits)}]}}"


def latex_number(value: float, digits: int) -> str:
    return "--" if pd.isna(value) else f"${value:z.{digits}f}$"


def methods(results: Results) -> str:
    return " ".join(_sentences(results, Settings(**results.record["settings"])))


def _sentences(results: Results, settings: Settings) -> Iterator[str]:
    record = results.record
    model = record["model"]
    used = usable(results.examples)
    packages = record["packages"]
    yield (
        f"We follow Luo et al. (ACL 2026, arXiv:2601.07422), as implemented in anchorlens {packages['anchorlens']} "
        f"on TransformerLens {packages['transformer-lens']}; what is marked as ours is not from their paper."
    )
    sets = ", ".join(
        f"{row.dataset} ({row.used:,} usable of {row.rows:,} rows)" for row in results.overview.itertuples()
    )
    sample = ""
    if settings.limit:
        sample = f", from a random sample of at most {settings.limit:,} rows per set (seed {settings.seed})"
    yield f"We studied {model['name']} ({model_details(model)}) on {sets}{sample}."
    built_in = [name for name, entry in record["datasets"].items() if entry["source"] == "built-in"]
    if built_in:
        yield f"The questions of {', '.join(built_in)} are model-written and ship with anchorlens."
    if any(hook["edits"] for hook in model.get("hooks", [])):
        yield "The model ran with additional hooks of ours attached."
    kinds = kinds_of(results.examples)
    history = History(results)
    if set(kinds.values()) != {STATEMENT}:
        yield from _prompts(results, settings, used)
    short_sets = [name for name, kind in kinds.items() if kind is None]
    if short_sets:
        yield from _responses(only(results, short_sets), settings, history)
    yield from _corrections(results, settings, history)
    if short_sets:
        yield _labels(results, used[used["dataset"].isin(short_sets)], history)
    yield from _sentences_and_statements(kinds, settings)
    if not results.probed():
        yield "No probe could be fitted, so no knockout was scored."
        return
    yield from _probes(results, settings, used)
    yield from map(terms_of(results), _knockout(settings, results.has_random_control))
    if CONTEXT_LATER in results.extras:
        yield (
            "By a measure that is ours, we divided the gap in the probe's logit between right and wrong answers among "
            "the answer, the passage and their match, by exchanging passages between examples of the same fold, on "
            f"{', '.join(results.extras[CONTEXT_LATER]['dataset'].unique())}."
        )
    if LATER in results.extras:
        yield (
            "By a measure that is ours, we divided the probe's signal, the gap in its logit between right and wrong "
            "answers, among the answer, the question and their match, by exchanging questions and answers between "
            "examples of the same fold and relation, with the donor's own logit as a control variate."
        )
        for cut, rows in results.extras[LATER].groupby("cut"):
            names = ", ".join(rows["dataset"].unique())
            yield f"On {names}, the exchanged answer began at {_CUT_WORDS[str(cut)]}."
        measured = results.extras[LATER]["dataset"].unique()
        if len(measured) < len(results.probed()):
            yield f"We took that measure only on {', '.join(measured)}."
        if partly := _partly_measured(results):
            yield f"That measure rests on only part of the examples of {', '.join(partly)}."
    for name, entry in results.interventions.items():
        count = len(
            results.effects.loc[results.effects["condition"] == name, ["dataset", "id"]].drop_duplicates()
        )
        part = f" on {count:,} of the {len(used):,} examples" if count < len(used) else ""
        yield f"We added the intervention “{name}” (ours){part}: {entry['label']}."
    tie = "a passage" if set(kinds.values()) == {SENTENCE} else "a subject"
    yield f"Our 95% intervals rest on {N_DRAWS:,} bootstrap resamples of groups that share {tie} or a question."


def _sentences_and_statements(kinds: Mapping[str, str | None], settings: Settings) -> Iterator[str]:
    if names := [name for name, kind in kinds.items() if kind == SENTENCE]:
        yield (
            f"In {', '.join(names)}, the data supplied the responses, and each sentence is an example. Sentences were "
            "split by sentencex and at line ends, unless the data gave them. All of one is the exact answer, and it is "
            f"wrong if it overlaps a span that the data marks. Those of one passage or question share a fold {_OURS}."
        )
        if settings.block != "context":
            yield "Their exact question tokens came from the data where given, and otherwise from a function or a rule."
    if names := [name for name, kind in kinds.items() if kind == STATEMENT]:
        yield (
            f"In {', '.join(names)}, each example is a statement with a supplied label, read after one opening token "
            "and no prompt. All of it is the exact answer. Its subject came from the data where given, and otherwise "
            f"from a function or a rule. A statement shares a fold with its negation and its subject {_OURS}."
        )


def _prompt(settings: Settings) -> str:
    prompts = {
        "short": "a two-shot prompt for a short answer",
        "raw": "the question alone" if settings.block == "question" else "the passage and the question, bare",
        "chat": "the question",
    }
    prompt = prompts.get(settings.prompt, f"the template {settings.prompt!r}")
    if settings.chat:
        prompt += " in the model's chat template"
    if settings.thinking:
        prompt += " with reasoning on"
    if settings.system is not None:
        prompt += f" and the system message {settings.system!r}"
    if settings.add_bos:
        prompt += ", after a BOS token"
    return prompt


def _prompts(results: Results, settings: Settings, used: pd.DataFrame) -> Iterator[str]:
    prompt = _prompt(settings)
    n_supplied = sum(entry.get("supplied_prompts", 0) for entry in results.record["datasets"].values())
    if n_supplied:
        yield f"In {n_supplied:,} rows the prompt came with the data, as token ids."
        if n_supplied < len(results.examples):
            yield f"The others' was {prompt} {_OURS}."
    else:
        yield f"The prompt was {prompt} {_OURS}."
    for column, what in (("context", "a context"), ("choices", "lettered choices")):
        if column not in used:
            continue
        count = used[column].dropna().map(len).astype(bool).sum()
        if count:
            yield f"The model was shown {what} in {count:,} examples."


def _responses(results: Results, settings: Settings, history: History) -> Iterator[str]:
    greedy = f"generated greedily, up to {settings.max_new_tokens} tokens"
    supplied = {name: entry.get("supplied") for name, entry in results.record["datasets"].items()}
    n_supplied = sum(filter(None, supplied.values()))
    n_replaced = len(_replaced(history))
    n_regenerated = len(history.corrected.get("response", ())) - n_replaced
    were_changed = n_replaced or n_regenerated or history.unlogged()["response"]
    at_first = "At first, the" if were_changed else "The"
    if None in supplied.values():  # an older folder did not record this
        yield f"Responses that the data did not supply were {greedy}."
    elif not n_supplied:
        yield f"{at_first} responses were {greedy}." if were_changed else f"Responses were {greedy}."
    else:
        sentence = f"{at_first} data supplied {n_supplied:,} responses"
        if n_supplied < results.examples["response"].notna().sum():
            if len(supplied) > 1:
                sentence += (
                    f" ({', '.join(f'{count:,} in {name}' for name, count in supplied.items() if count)})"
                )
            sentence += f"; the others were {greedy}"
        yield f"{sentence}."
    if n_replaced:
        yield f"We then replaced the response in {_rows(n_replaced)} with text of our own."
    if n_regenerated:
        yield f"In {_rows(n_regenerated)} we discarded the response, and a new one was {greedy}."
    if n_retokenized := results.examples["retokenized"].sum():
        yield f"In {_rows(n_retokenized)} the response was tokenised from text."


def _replaced(history: History) -> list[Change]:
    """The responses that are now the user's text."""
    return list(filter(_has_text, history.corrected.get("response", ())))


def _has_text(edit: Change) -> bool:
    """A cell that the user cleared was computed again."""
    return bool(cell_text(json.loads(edit.given or "null")))


def _corrections(results: Results, settings: Settings, history: History) -> Iterator[str]:
    corrected = history.corrected
    parts = [
        f"{words} in {_rows(len(corrected[name]))}" for name, words in _CORRECTED.items() if name in corrected
    ]
    if parts:
        yield f"After a first run, we corrected {', '.join(parts)}."
    reworded = {(edit.dataset, edit.id) for name in TEXTS - {"response"} for edit in corrected.get(name, ())}
    answered = {(edit.dataset, edit.id) for edit in corrected.get("response", ())}
    if reworded - answered:
        yield f"In {_rows(len(reworded - answered))} the response is still the one to the uncorrected prompt."
    entries = results.record["datasets"]
    if any(entries[name].get("supplied_prompts") for name, _ in reworded | answered):
        yield f"A row whose text we corrected got a new prompt: {_prompt(settings)}."
    if unlogged := history.unlogged():
        counts = ", ".join(f"{name} in {_rows(count)}" for name, count in unlogged.items())
        yield f"After a first run, we edited these columns of the examples: {counts}."
    if n_left_out := results.examples["skipped"].str.startswith(LEFT_OUT).sum():
        yield f"We left out {_rows(n_left_out)} by our own judgement."


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _labels(results: Results, used: pd.DataFrame, history: History) -> str:
    graders = _functions(results, "grader")
    extractors = _functions(results, "extractor")
    if not results.record["functions"]["extractor"]:
        extractors.insert(0, "a rule")
    reader = (results.record.get("reader") or {}).get("name")
    # A table from an earlier run says how its labels and answers were found, but names no function or reader.
    grader = f"our function {' or '.join(graders)}" if graders else "a function of ours, in an earlier step"
    labellers = _LABELLERS | {"grader": f"assigned by {grader}"}
    finders = _FINDERS | {
        "reader": f"by the extractive reader {reader}" if reader else "by an extractive reader"
    }
    edited = {*history.corrected, *history.unlogged()}
    if "correct" in edited:
        labellers["given"] += " or corrected afterwards"
    if edited & {"answer", "answer_positions"}:
        finders["given"] += " or corrected"
    usual_labeller = "grader" if results.record["functions"]["grader"] else "rules"
    return (
        f"Labels were {_counted(used, 'label_by', labellers, usual_labeller)}. Exact answer tokens were found "
        f"{_counted(used, 'answer_by', finders, 'rules')}. The exact question tokens, its subject and property, came "
        f"from the data where given, and otherwise from {' or '.join(extractors)}. These procedures are ours."
    )


def _functions(results: Results, role: str) -> list[str]:
    """The names of the run's function, and of any other that served its corrections."""
    names = [results.record["functions"][role]]
    for entry in results.record["datasets"].values():
        names += entry.get("corrected_with", {}).get(role, ())
    return list(dict.fromkeys(filter(None, names)))


def _probe_kind(settings: Settings) -> str:
    kinds = {
        "logistic": f"a logistic probe (standardised, class-balanced, L2 with C = {settings.penalty:g}; our choices)",
        "mass_mean": "a mass-mean probe (our choice; the paper's are logistic)",
    }
    return kinds.get(settings.probe, f"{settings.probe} {_OURS}")


def _given_probes(results: Results, settings: Settings) -> Iterator[str]:
    study = results.record["given_probes"]["study"]
    where = f"{_SITES[settings.site]} at {_POSITIONS[settings.position]}"
    yield f"The probes were given, and not fitted in this run {_OURS}."
    if study is None:
        yield f"We supplied a direction and a bias for {layers_in_words(results.layers)}, which read {where}."
        return
    fitted_under = Settings(**study["settings"])
    sources = study["datasets"]
    yield (
        f"They come from an earlier run of the same model on {', '.join(sources)}, whose prompt was "
        f"{_prompt(fitted_under)}. For each data set and layer, that run fitted {_probe_kind(fitted_under)} to "
        f"{where}, by {fitted_under.folds}-fold cross-fitting."
    )
    n_seen = sum(sum(results.record["datasets"][name]["seen"].values()) for name in results.probed())
    n_new = len(usable(results.examples)) - n_seen
    if n_seen:
        yield (
            f"In {_rows(n_seen)} the question, the subject or the group was among that run's, and the score is that "
            "of the fold's probe that had not seen it."
        )
    if n_new:
        mean = "the mean of the folds' probes"
        if len(sources) > 1:
            has_namesake = not set(sources).isdisjoint(results.probed())
            mean += (
                ", over the set of the same name or else all sets" if has_namesake else ", over all its sets"
            )
        yield f"We scored {_rows(n_new)} that it had not seen with {mean}."


def _probes(results: Results, settings: Settings, used: pd.DataFrame) -> Iterator[str]:
    if results.has_given_probes:
        yield from _given_probes(results, settings)
        return
    yield (
        f"For each data set and layer we fitted {_probe_kind(settings)} to "
        f"{_SITES[settings.site]} at {_POSITIONS[settings.position]} {_OURS}. Each example was scored by a probe that "
        f"had not seen it, its subject or its question, by {settings.folds}-fold cross-fitting {_OURS}."
    )
    if "fold_group" in used and used["fold_group"].notna().any():
        yield "Rows that the data ties together stayed in one fold, and were resampled together."
    lacking = [name for name in results.record["datasets"] if name not in results.probed()]
    if lacking:
        yield f"No probe could be fitted for {', '.join(lacking)}."


def _knockout(settings: Settings, has_control: bool) -> Iterator[str]:
    blocked = _BLOCKED[settings.block]
    if settings.block != "question":
        blocked += f" {_OURS}"
    how = _MODES[settings.mode]
    yield (
        f"For the probe at layer k, attention from later positions to "
        f"{blocked} was blocked in all layers up to k; the edges "
        f"were {how} {_OURS}. An example is Q-anchored at a layer if this flips the probe's verdict, and A-anchored "
        f"otherwise. ΔP is the change, in points, of the probability of the probe's own first verdict {_OURS}."
    )
    if settings.block == "question":
        yield f"As a control we blocked other tokens of the question: as many, or all if there were fewer {_OURS}."
    elif has_control:
        yield f"As a control we put a shuffled copy of those tokens in after the passage, and blocked that {_OURS}."


def _counted(used: pd.DataFrame, column: str, words: dict[str, str], usual: str) -> str:
    """Each way with its count, if there are several. An older folder has no such column."""
    counts = used[column].value_counts() if column in used else pd.Series()
    if counts.empty or counts.sum() < len(used):
        return f"{words[usual]}, unless supplied"
    if len(counts) == 1:
        [way] = counts.index
        return words.get(way, way)
    return " or ".join(f"{words.get(way, way)} ({count:,})" for way, count in counts.items())
