"""Linear attention and state spaces: against their references in the suite `recurrence`, and against FLA in `fla`.

FLA autotunes for minutes on its first call. `TRITON_CACHE_AUTOTUNING=1` keeps its choices for later runs.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import flag_gems
from flag_gems.benchmark.case import Case, kind
from flag_gems.benchmark.cases.fused.training import agree, step
from flag_gems.fused.conv1d import reference as conv_reference
from flag_gems.fused.normalization import reference as norm_reference
from flag_gems.fused.recurrence import reference
from flag_gems.harness.tensors import Tensors

Function = Callable[..., Any]
HEADS, DIM = 16, 128  # Qwen3.5's linear layers
LENGTHS = (2048, 4096, 8192, 16384, 32768)
_agree = functools.partial(agree, 0.02)


def delta_inputs(t: Tensors, batch: int, length: int, kda: bool = False, heads: int = HEADS) -> list[Tensor]:
    g = F.logsigmoid(t.of(torch.float32)(batch, length, heads, *[DIM] * kda) + 3)
    return [*(t(batch, length, heads, DIM) for _ in range(3)), g, t(batch, length, heads).sigmoid()]


def _training(t: Tensors, inputs: Callable[[], Sequence[Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    """The arguments, and the gradient of a result that is laid out like the first of them."""
    arguments = [each.requires_grad_() for each in inputs()]
    return arguments, [torch.empty_like(arguments[0]).copy_(t(*arguments[0].shape))]


def fla_function(name: str) -> Function:
    """FLA refuses its backward pass on Hopper with Triton 3.4 to 3.7.0. That is lifted here, to time it."""
    importlib.import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True  # type: ignore[attr-defined]
    return getattr(importlib.import_module("fla.ops.kda" if "kda" in name else "fla.ops.gated_delta_rule"), name)


def _output_of(find: Callable[[str], Function], name: str) -> Function:
    return functools.partial(step, lambda *inputs: find(name)(*inputs, use_qk_l2norm_in_kernel=True)[0])


def _by_reference(*inputs: Any) -> Tensor:
    return reference.chunked(*inputs, None, None, DIM**-0.5, True, True, 0)[0]  # type: ignore[call-arg]


def _delta_cases(name: str, against_fla: bool, t: Tensors) -> Iterator[Case]:
    if against_fla and not importlib.util.find_spec("fla"):
        return
    ours = _output_of(functools.partial(getattr, flag_gems), name)
    other = _output_of(fla_function, name) if against_fla else functools.partial(step, _by_reference)
    for length in LENGTHS if against_fla else LENGTHS[:1]:
        make = functools.partial(_training, t, functools.partial(delta_inputs, t, 1, length, "kda" in name))
        yield Case(f"{length} x {HEADS} x {DIM}", make, ours, check=_agree, stock=other, tunes=against_fla)


for _name in ("chunk_gated_delta_rule", "chunk_kda"):
    kind(_name, "recurrence")(functools.partial(_delta_cases, _name, False))
    kind(f"against FLA: {_name}", "fla")(functools.partial(_delta_cases, _name, True))


def _both_passes(label: str, t: Tensors, inputs: Any, ours: Function, eager: Function, passes: int) -> Iterator[Case]:
    """`passes` is how often the forward and the backward together must move a tensor like the first input."""
    yield Case(label, inputs, ours, check=_agree, stock=eager)
    like = inputs.keywords["shape"]
    make, size = functools.partial(_training, t, inputs), passes * like.numel() * t.dtype.itemsize
    run, stock = functools.partial(step, ours), functools.partial(step, eager)
    yield Case(f"{label}, and backward", make, run, bytes=size, check=_agree, stock=stock)


@kind("causal_conv1d_fn", "recurrence")
def convolutions(t: Tensors) -> Iterator[Case]:
    def inputs(shape: torch.Size) -> list[Tensor]:
        return [t(*shape).mT, t(shape[2], 4)]

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return F.silu(F.conv1d(x, weight[:, None], padding=3, groups=len(weight))[..., :-3])

    ours = functools.partial(flag_gems.causal_conv1d_fn, activation="silu")
    yield from _both_passes(
        "4 x 4096 x 6144", t, functools.partial(inputs, shape=torch.Size([4, 4096, 6144])), ours, eager, 5
    )


@kind("gated_rms_norm", "recurrence")
def gated_norms(t: Tensors) -> Iterator[Case]:
    def inputs(shape: torch.Size) -> list[Tensor]:
        return [t(*shape), t(*shape), t(shape[1])]

    for rows, size, norm_first in ((524288, 128, True), (16384, 4096, False)):
        options: Any = dict(eps=1e-6, activation="silu", norm_before_gate=norm_first, group_size=size)
        ours, eager = (functools.partial(each.gated_rms_norm, **options) for each in (flag_gems, norm_reference))
        yield from _both_passes(
            f"{rows} x {size}", t, functools.partial(inputs, shape=torch.Size([rows, size])), ours, eager, 8
        )


@kind("one token", "recurrence")
def updates(t: Tensors) -> Iterator[Case]:
    """The last two overwrite their state, so only the bytes of one read and one write of it are counted for them."""
    wide = t.of(torch.float32)

    def delta_step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Any:
        options = dict(initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)
        return flag_gems.fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta, **options)

    for label, kda in (("gated delta rule", False), ("KDA", True)):
        yield Case(
            f"{label}, 256 x {HEADS} x {DIM}",
            lambda kda=kda: [*delta_inputs(t, 256, 1, kda), wide(256, HEADS, DIM, DIM)],  # type: ignore[misc]
            delta_step,
            check=_agree,
            stock=lambda *inputs: reference.stepwise(*inputs, None, DIM**-0.5, True),  # type: ignore[call-arg]
        )

    def mamba_inputs() -> list[Any]:
        dt, A = t(128, 64, 1).expand(-1, -1, 64), -wide(64, 1, 1).exp().expand(-1, 64, 128)
        return [wide(128, 64, 64, 128), t(128, 64, 64), dt, A, t(128, 8, 128), t(128, 8, 128), None, None, None, True]

    yield Case(
        "Mamba-2, 128 x 64 x 64 x 128", mamba_inputs, flag_gems.selective_state_update,
        bytes=2 * 128 * 64 * 64 * 128 * 4, check=_agree, stock=reference.selective_state_update,
    )  # fmt: skip
    yield Case(
        "conv1d, 2048 x 6144",
        lambda: [t(2048, 1, 6144).mT, t(2048, 6144, 4), t(6144, 4), None],
        functools.partial(flag_gems.causal_conv1d_update, activation="silu"),
        bytes=2 * 2048 * 6144 * 5 * t.dtype.itemsize,
        check=_agree,
        stock=functools.partial(conv_reference.causal_conv1d_update, silu=True),
    )
