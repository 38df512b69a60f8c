"""A run as a paper needs it: a table in LaTeX, and a paragraph of methods."""

import re
import unicodedata
from collections.abc import Iterator

import pandas as pd

from anchorlens.analysis.sources import LATER, SOURCES, about_answer_shares
from anchorlens.core.results import Results
from anchorlens.core.settings import Settings
from anchorlens.pipeline.probe_warnings import about_probes
from anchorlens.stats.intervals import N_DRAWS
from anchorlens.stats.tables import usable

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
_TABLE = r"""\begin{table*}
\centering\footnotesize\setlength{\tabcolsep}{3pt}
\caption{%s}
\label{tab:anchorlens}\smallskip
\begin{tabular}{l%s}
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
    "context": "the context's tokens",
    "both": "the exact question tokens and the context",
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
}
_LABELLERS = {
    "rules": "assigned by rule-based matching against the gold answers",
    "given": "supplied with the data or corrected afterwards",
}
_FINDERS = {"rules": "by rules", "given": "as supplied", "reader": "by the extractive reader"}


def latex_table(results: Results) -> str:
    means = results.extras.get(LATER, pd.DataFrame(columns=["dataset", "source", "share", "low", "high"]))
    shares = means.set_index(["dataset", "source"])
    header = ["Data set", "$n$", "Right", "AUC", "Flips", "Random"]
    has_shares = len(means) > 0
    if has_shares:
        header += [source.capitalize() for source in SOURCES]
    caveats = {
        r"$^\dagger$": (about_probes(results), "The probe is not reliably above chance."),
        r"$^\ddagger$": (
            about_answer_shares(results),
            "The answer's share does not separate it from the match.",
        ),
        r"$^\ast$": (_partly_measured(results), "The shares rest on fewer than nine in ten of the examples."),
    }
    lines = [header]
    for row in results.overview.itertuples():
        marks = "".join(mark for mark, (names, _) in caveats.items() if row.dataset in names)
        cells = [f"{{{escaped(row.dataset)}}}{marks}", f"{row.used:,}", _number(row.accuracy, 1)]
        cells += [_number(row.probe_auc, 2), _number(row.flip_rate, 1), _number(row.random_flip_rate, 1)]
        if not has_shares:
            lines.append(cells)
            continue
        set_shares = shares.reindex([(row.dataset, source) for source in SOURCES])
        lines.append(cells + [_number(share, 2) for share in set_shares["share"]])
        if set_shares["share"].notna().any():
            intervals = map(_interval, set_shares["low"], set_shares["high"])
            lines.append([""] * len(cells) + list(intervals))
    caption = [
        f"{escaped(results.record['model']['name'])}. Right is the percentage of right answers.",
        "AUC is the probe's, held out, at its best layer. Flips and Random are the percentages of verdicts that flip"
        " in the later",
        f"half of the layers when {_BLOCKED[results.block]}, or random tokens, are knocked out.",
    ]
    if has_shares:
        caption.append(
            r"The last three columns are the shares of the signal in those layers, with 95\% intervals."
        )
    caption += [f"{mark}{meaning}" for mark, (names, meaning) in caveats.items() if names]
    header_line, *body = [" & ".join(cells) + r" \\" for cells in lines]
    alignments = "r" * (len(header) - 1)
    return _TABLE % (" ".join(caption), alignments, header_line, "\n".join(body))


def _partly_measured(results: Results) -> list[str]:
    means = results.extras.get(LATER)
    if means is None:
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


def _interval(low: float, high: float) -> str:
    return rf"{{\scriptsize [{_number(low, 2)}, {_number(high, 2)}]}}"


def _number(value: float, digits: int) -> str:
    return "--" if pd.isna(value) else f"${value:z.{digits}f}$"


def methods(results: Results) -> str:
    return " ".join(_sentences(results, Settings(**results.record["settings"])))


def _sentences(results: Results, settings: Settings) -> Iterator[str]:
    record = results.record
    model = record["model"]
    used = usable(results.examples)
    revision = f", revision {model['revision'][:10]}" if model.get("revision") else ""
    yield (
        f"We follow Luo et al. (arXiv:2601.07422), as implemented in anchorlens {record['packages']['anchorlens']} "
        f"on TransformerLens {record['packages']['transformer-lens']}; what is marked as ours is not from their paper."
    )
    sets = ", ".join(
        f"{row.dataset} ({row.used:,} usable of {row.rows:,} rows)" for row in results.overview.itertuples()
    )
    sample = ""
    if settings.limit:
        sample = f", from a random sample of at most {settings.limit:,} rows per set (seed {settings.seed})"
    yield f"We studied {model['name']} ({model['n_layers']} layers, {model['dtype']}{revision}) on {sets}{sample}."
    built_in = [name for name, entry in record["datasets"].items() if entry["source"] == "built-in"]
    if built_in:
        yield f"The questions of {', '.join(built_in)} are model-written and ship with anchorlens."
    if any(hook["edits"] for hook in model.get("hooks", [])):
        yield "The model ran with additional hooks of ours attached."
    yield from _prompts(results, settings, used)
    yield _responses(results, settings)
    yield _labels(results, used)
    yield from _probes(results, settings)
    yield from _knockout(settings)
    if LATER in results.extras:
        yield (
            "By a measure that is ours, we divided the probe's signal, the gap in its logit between right and wrong "
            "answers, among the answer, the question and their match, by exchanging questions and answers between "
            "examples of the same fold and relation."
        )
        if partly := _partly_measured(results):
            yield f"That measure rests on only part of the examples of {', '.join(partly)}."
    for name, entry in results.interventions.items():
        yield f"We added the intervention “{name}” (ours): {entry['label']}."
    yield f"Our 95% intervals rest on {N_DRAWS:,} bootstrap resamples of groups that share a subject or a question."


def _prompts(results: Results, settings: Settings, used: pd.DataFrame) -> Iterator[str]:
    prompts = {
        "short": "a two-shot prompt for a short answer",
        "raw": "the question alone",
        "chat": "the question",
    }
    prompt = prompts.get(settings.prompt, f"the template {settings.prompt!r}")
    if settings.chat:
        prompt += " in the model's chat template"
    if settings.thinking:
        prompt += " with reasoning on"
    if settings.system is not None:
        prompt += f" and the system message {settings.system!r}"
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


def _responses(results: Results, settings: Settings) -> str:
    greedy = f"generated greedily, up to {settings.max_new_tokens} tokens"
    entries = results.record["datasets"].values()
    if any("supplied" not in entry for entry in entries):  # an older folder did not record this
        return f"Responses that the data did not supply were {greedy}."
    n_supplied = sum(entry["supplied"] for entry in entries)
    if not n_supplied:
        return f"Responses were {greedy}."
    sentence = f"The data supplied {n_supplied:,} responses"
    n_retokenized = results.examples["retokenized"].sum()
    if n_retokenized:
        sentence += f" ({n_retokenized:,} tokenised again from text)"
    if n_supplied < len(results.examples):
        sentence += f"; the others were {greedy}"
    return sentence + "."


def _labels(results: Results, used: pd.DataFrame) -> str:
    functions = results.record["functions"]
    reader = (results.record.get("reader") or {}).get("name")
    labellers = _LABELLERS | {"grader": f"assigned by our function {functions['grader']}"}
    finders = _FINDERS | {"reader": f"by the extractive reader {reader}"}
    return (
        f"Labels were {_counted(used, 'label_by', labellers)}. Exact answer tokens were found "
        f"{_counted(used, 'answer_by', finders)}. The exact question tokens, its subject and property, came from the "
        f"data where given, and otherwise from {functions['extractor'] or 'a rule'}. These procedures are ours."
    )


def _probes(results: Results, settings: Settings) -> Iterator[str]:
    kinds = {
        "logistic": f"a logistic probe (standardised, class-balanced, L2 with C = {settings.penalty:g}; our choices)",
        "mass_mean": "a mass-mean probe (our choice; the paper's are logistic)",
    }
    probe = kinds.get(settings.probe, f"{settings.probe} {_OURS}")
    yield (
        f"For each data set and layer we fitted {probe} to "
        f"{_SITES[settings.site]} at {_POSITIONS[settings.position]} {_OURS}. Each example was scored by a probe that "
        f"had not seen it, its subject or its question, by {settings.folds}-fold cross-fitting {_OURS}."
    )
    if "fold_group" in results.examples and results.examples["fold_group"].notna().any():
        yield "Rows that the data ties together stayed in one fold, and were resampled together."
    lacking = [name for name in results.record["datasets"] if name not in results.probed()]
    if lacking:
        yield f"No probe could be fitted for {', '.join(lacking)}."


def _knockout(settings: Settings) -> Iterator[str]:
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


def _counted(used: pd.DataFrame, column: str, words: dict[str, str]) -> str:
    """Each way with its count, if there are several. An older folder has no such column."""
    counts = used[column].value_counts() if column in used else pd.Series()
    if counts.empty or counts.sum() < len(used):
        return f"{words['rules']}, unless supplied"
    if len(counts) == 1:
        [way] = counts.index
        return words.get(way, way)
    return " or ".join(f"{words.get(way, way)} ({count:,})" for way, count in counts.items())
