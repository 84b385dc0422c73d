"""Private API of `torch.compile`'s tracer, for code that must run between two graphs. Nothing here imports it early."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from flag_gems.runtime.adapters.torch_private import constant_for_compiler

F = TypeVar("F", bound=Callable[..., Any])


@constant_for_compiler
def _allows_graph_breaks() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break or tracer.export)


def can_run_eagerly() -> bool:
    """False under `fullgraph=True` and `torch.export`."""
    return not torch.compiler.is_compiling() or (torch.compiler.is_dynamo_compiling() and _allows_graph_breaks())


def between_graphs(function: F) -> F:
    """A call of the function ends the graph, and runs eagerly. What it calls is compiled as usual."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
