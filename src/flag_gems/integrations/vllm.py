"""The plugin that vLLM calls in each of its processes. vLLM loads every installed plugin, so this one is opt-in."""

from __future__ import annotations

import os

import flag_gems

NAME = "gems"  # of the entry point
_CHOICES = ("0", "1", "all")


def register() -> None:
    """`GEMS_VLLM=1`, or naming the plugin in `VLLM_PLUGINS`, patches vLLM. `GEMS_VLLM=all` also calls `enable()`."""
    is_named = NAME in os.environ.get("VLLM_PLUGINS", "").split(",")
    choice = os.environ.get("GEMS_VLLM", "").strip().lower() or str(int(is_named))
    if choice not in _CHOICES:
        raise ValueError(f"GEMS_VLLM={choice!r} is not one of: {', '.join(_CHOICES)}")
    if choice == "0":
        return
    from flag_gems.patches import wants_batch_invariance  # here, since it imports Triton's compiler

    flag_gems.apply_gems_patches_to_vllm(verbose=False)
    if choice == "all" and not wants_batch_invariance():
        flag_gems.enable()
