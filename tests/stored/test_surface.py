"""A program written against a release keeps working: every name, argument and flag is still there."""

import json
from pathlib import Path

import pytest
from stored import surface

RELEASES = sorted(Path(__file__).parent.glob("release-*.json"))


def breaks(released, current):
    """What a caller of `released` would trip over in `current`."""
    found = [f"{name} is gone" for name in released.keys() - current.keys()]
    for name in released.keys() & current.keys():
        old, new = released[name], current[name]
        if old is None or new is None:
            found += [f"{name} changed between a method and a value"] * (old != new)
            continue
        # All that the release said of an argument must hold. One that was required may gain a default.
        found += [
            f"{name}: {key} changed" for key in old if key not in new or new[key] | old[key] != new[key]
        ]
        in_place = [
            [key for key in one if one[key].get("kind") == "POSITIONAL_OR_KEYWORD"] for one in (old, new)
        ]
        found += [f"{name}: the order changed"] * (in_place[1][: len(in_place[0])] != in_place[0])
        found += [
            f"{name}: {key} is new and required"
            for key in new.keys() - old.keys()
            if new[key].get(
                "required", "default" not in new[key] and not new[key].get("kind", "").startswith("VAR")
            )
        ]
    return found


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_arguments_and_flags_still_work(release):
    current = surface.names() | {f"anchorlens {name}": flags for name, flags in surface.flags().items()}
    assert breaks(json.loads(release.read_text()), current) == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda b, a, *, c=1: None,
        lambda a, b, *, c=2: None,
        lambda a, b, *, c: None,
        lambda a, b, *, d=1: None,
        lambda a, *, b, c=1: None,
        lambda a, b, *, c=1, d: None,
    ],
)
def test_a_break_is_noticed(changed):
    released = {"f": surface.arguments(lambda a, b, *, c=1: None)}
    assert breaks(released, {"f": surface.arguments(changed)})
    assert breaks(released, {})
    assert not breaks(released, {"f": surface.arguments(lambda a, b=0, *, c=1, d=2: None)})
