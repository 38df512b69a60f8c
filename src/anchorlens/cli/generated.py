"""A command for each analysis that has none written for it, made from its `Study` method.

The method's options become the flags, and its docstring the help. They are read from the source, since importing
`Study` loads torch, which `--help` must not wait for.
"""

import ast
import inspect
import re
from collections.abc import Callable, Collection, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Option

from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.cli.on_a_run import check_by, on_a_run, save_plot
from anchorlens.core import settings

_SHARED = {"datasets": ("dataset", flags.Datasets), "limit": ("limit", flags.Limit)}
_FUNCTIONS = ("grader", "extractor")  # no flag can give these
_TYPES = {"bool": bool, "float": float, "int": int}


def analysis_commands(but: Collection[str]) -> Iterator[Callable[..., None]]:
    """One for each method that returns an `Experiment`, but for those that are named."""
    module = ast.parse((files("anchorlens") / "api" / "study.py").read_text(encoding="utf-8"))
    [study] = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == "Study"]
    for method in study.body:
        if not isinstance(method, ast.FunctionDef) or method.name in but or method.name.startswith("_"):
            continue
        if method.returns and ast.unparse(method.returns) == "Experiment":
            yield _command(method)


def _command(method: ast.FunctionDef) -> Callable[..., None]:
    def command(
        study: Any, folder: Path, dataset: Any = None, output: Any = None, by: Any = None, **options: Any
    ) -> None:
        from anchorlens.pipeline.analysis import registered_as
        from anchorlens.store.contents import table_file

        analysis = registered_as(method.name)
        check_by(study, by, analysis.extra_splits)
        options["datasets"] = dataset
        given = {name: value for name, value in options.items() if value is not None}
        result = getattr(study, method.name)(**given)
        printing.print_claims(study.findings, analysis.claims)
        table_name = analysis.result or analysis.first_table()
        printing.print_files(folder, table_file(table_name, result.table), "report.html")
        save_plot(result, folder / f"{method.name}.png", output, by=by)

    docstring = ast.get_docstring(method) or ""
    parameters = [_parameter("study", Any), _parameter("folder", Path)]
    for option, default in zip(method.args.kwonlyargs, method.args.kw_defaults, strict=True):
        if option.arg not in _FUNCTIONS:
            parameters.append(_flag(option, default, docstring))
    parameters += [_parameter("output", flags.Picture, None), _parameter("by", flags.By, None)]
    command.__name__ = method.name
    command.__doc__ = docstring.partition("\n")[0].replace("`", "")
    command.__annotations__ = {}  # Typer would prefer them to the signature's
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return on_a_run(command)


def _flag(option: ast.arg, default: ast.expr | None, docstring: str) -> inspect.Parameter:
    if option.arg in _SHARED:
        return _parameter(*_SHARED[option.arg], None)
    type_names = re.findall(r"\w+", ast.unparse(option.annotation)) if option.annotation else []
    value_type: Any = next((kind for name, kind in _TYPES.items() if name in type_names), str)
    help_texts = [_described(option.arg, docstring) or _choices(type_names)]
    value = inspect.Parameter.empty if default is None else _literal(default)
    if "Sequence" in type_names:
        value_type = list[value_type]
        if "Span" in type_names:
            help_texts = [_choices(type_names)]
        help_texts.append("Repeat the flag for several.")
        if default is not None and value is not None:
            help_texts.append(f"By default {value}.")
            value = None
    return _parameter(option.arg, Annotated[value_type | None, Option(help=" ".join(help_texts))], value)


def _literal(default: ast.expr) -> Any:
    """None for a default such as a named constant. That flag is then not passed on, so the default still holds."""
    try:
        return ast.literal_eval(default)
    except ValueError:
        return None


def _parameter(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _described(option: str, docstring: str) -> str:
    """The option's entry under Args, with its further lines."""
    entry = re.search(rf"^    {option}: (.*(?:\n {{8}}.*)*)", docstring, re.MULTILINE)
    return " ".join(entry[1].replace("`", "").split()) if entry else ""


def _choices(type_names: list[str]) -> str:
    """The values of a type such as `Site`."""
    choices: list[str] = []
    for name in dict.fromkeys(type_names):
        choices += get_args(getattr(settings, name, None))
    return f"One of {', '.join(choices)}." if choices else ""
