"""The public names, their arguments and the flags, as plain data. `python surface.py FILE` freezes a release's."""

import inspect
import json
import sys
from pathlib import Path

import typer

import anchorlens as al
from anchorlens.cli import app


def arguments(function):
    return {
        name: {"kind": part.kind.name}
        | ({} if part.default is part.empty else {"default": repr(part.default)})
        for name, part in inspect.signature(function).parameters.items()
    }


def names():
    """Each public function, class and member. A member that is not called has no arguments: None."""
    public = {name: getattr(al, name) for name in al.__all__ if name != "hooks"}
    public |= {f"hooks.{name}": getattr(al.hooks, name) for name in al.hooks.__all__}
    found = {}
    for name, value in public.items():
        # Users get the other classes from a function, and never call them.
        is_called = inspect.isfunction(value) or name in (
            "Settings",
            "Probe",
            "Experiment",
            "Knockout",
            "Patch",
            "Swap",
        )
        found[name] = arguments(value) if is_called else None
        for member, held in vars(value).items() if inspect.isclass(value) else ():
            if not member.startswith("_"):
                held = getattr(value, member)
                found[f"{name}.{member}"] = arguments(held) if inspect.isroutine(held) else None
    return found


def flags():
    return {
        name: {
            spelling: {
                "position": index if flag.param_type_name == "argument" else None,
                "default": repr(flag.default),
                "required": flag.required,
                "repeats": flag.multiple or flag.nargs == -1,
                "takes_value": not getattr(flag, "is_flag", False),
            }
            for index, flag in enumerate(command.params)
            for spelling in flag.opts
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in names().items()]
    lines += [f'"anchorlens {key}": {json.dumps(value)}' for key, value in flags().items()]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
