"""The entry point that vLLM loads in each process."""

import re
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import flag_gems
from flag_gems.integrations import vllm

GROUP = "vllm.general_plugins"
PROJECT = (Path(__file__).parents[2] / "pyproject.toml").read_text()


@pytest.fixture
def load(monkeypatch):
    """Calls the declared entry point with these variables. Returns whether it patched, and whether it enabled."""
    ((name, target),) = re.findall(rf'entry-points."{GROUP}"\]\n(\w+) = "(.*)"', PROJECT)
    assert name == vllm.NAME
    calls = []
    monkeypatch.setattr(flag_gems, "apply_gems_patches_to_vllm", lambda verbose: calls.append(verbose))

    def run(**variables):
        for each in ("GEMS_VLLM", "VLLM_PLUGINS", "VLLM_BATCH_INVARIANT"):
            monkeypatch.setenv(each, variables.get(each, ""))
        EntryPoint(name, target, GROUP).load()()
        return bool(calls), bool(flag_gems.all_registered_keys())

    return run


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({}, (False, False)),
        (dict(VLLM_PLUGINS="other"), (False, False)),
        (dict(VLLM_PLUGINS="other,gems"), (True, False)),
        (dict(VLLM_PLUGINS="gems", GEMS_VLLM="0"), (False, False)),
        (dict(GEMS_VLLM="1"), (True, False)),
        (dict(GEMS_VLLM="all"), (True, True)),
        (dict(GEMS_VLLM="all", VLLM_BATCH_INVARIANT="1"), (True, False)),
    ],
)
def test_it_does_only_what_was_asked(load, variables, expected):
    assert load(**variables) == expected


def test_a_mistyped_choice_is_an_error(load):
    with pytest.raises(ValueError, match="GEMS_VLLM='al'"):
        load(GEMS_VLLM="al")
