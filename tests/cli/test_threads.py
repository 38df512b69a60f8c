"""The command's threads sleep when they wait, unless the user has chosen otherwise."""

import os

import pytest

from anchorlens import cli


@pytest.mark.parametrize(("chosen", "expected"), [({}, "PASSIVE"), ({"GOMP_SPINCOUNT": "9"}, None)])
def test_the_wait_policy_holds_for_the_command_alone(monkeypatch, chosen, expected):
    policies = []
    monkeypatch.setattr(os, "environ", dict(chosen))
    monkeypatch.setattr(cli, "app", lambda **_: policies.append(os.environ.get("OMP_WAIT_POLICY")))
    cli.main()
    assert policies == [expected]
    assert os.environ == chosen
