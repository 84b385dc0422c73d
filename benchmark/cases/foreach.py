"""Optimizer steps and gradient clipping, on the parameter shapes of real models."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors

Shapes = list[tuple[int, ...]]

_LLAMA_LAYER: Shapes = [*[(2048, 2048), (512, 2048), (2048, 8192), (2048,)] * 2, (8192, 2048)]
_BERT_LAYER: Shapes = [*[(768, 768)] * 4, *[(3072, 768)] * 2, (3072,), *[(768,)] * 9]
_RESNET_BLOCK: Shapes = [(64, 256, 1, 1), (64, 64, 3, 3), (256, 64, 1, 1), *[(64,)] * 4, *[(256,)] * 2]
MODELS: dict[str, tuple[Shapes, torch.dtype]] = {
    "Llama-1B": ([(128256, 2048), *_LLAMA_LAYER * 16, (2048,)], torch.bfloat16),
    "BERT-base (fp32)": ([(30522, 768), *_BERT_LAYER * 12, (30522,)], torch.float32),
    "144 small tensors (fp32)": (_RESNET_BLOCK * 16, torch.float32),
}


def _list_kind(name: str, lists: int, passes: int, run: Callable[..., Any], dtype: torch.dtype | None = None) -> None:
    """`run` takes `lists` lists of positive tensors and a list of 0-dim ones, and moves `passes` lists' bytes."""

    def make(t: Tensors, shapes: Shapes) -> tuple[Any, ...]:
        ones = [torch.ones((), device=t.device) for _ in shapes]
        return (*([t(*shape).abs_().add_(1) for shape in shapes] for _ in range(lists)), ones)

    def cases(t: Tensors) -> Iterator[Case]:
        for model, (shapes, own) in MODELS.items():
            of = t.of(dtype if dtype and own.itemsize == 2 else own)
            size = passes * of.dtype.itemsize * sum(map(math.prod, shapes))
            yield Case(model, lambda of=of, shapes=shapes: make(of, shapes), run, bytes=size)  # type: ignore[misc]

    kind(name, "other")(cases)


def _adamw(params: Any, grads: Any, means: Any, squares: Any, steps: Any) -> Any:
    settings = dict(lr=1e-3, beta1=0.9, beta2=0.999, weight_decay=0.01, eps=1e-8, amsgrad=False, maximize=False)
    torch.ops.aten._fused_adamw_(params, grads, means, squares, [], steps, **settings)
    return params[-2], means[-2]


def _in_place(name: str, *arguments: Any) -> Callable[..., Any]:
    def run(*lists: Any) -> Any:
        getattr(torch, name)(*lists[:-1], *arguments)
        return lists[0][-2]

    return run


def _count_steps(ones: Any) -> Any:
    torch.ops.aten._foreach_add_.Scalar(ones, 1)
    return ones[0]


def _unscale(grads: Any, ones: Any) -> Any:
    torch.ops.aten._amp_foreach_non_finite_check_and_unscale_(grads, ones[0], ones[1])
    return grads[-2]


_list_kind("fused AdamW", 4, 7, _adamw)
_list_kind("foreach mul by a number", 1, 2, _in_place("_foreach_mul_", 0.999))
_list_kind("foreach lerp", 2, 3, _in_place("_foreach_lerp_", 0.1))
_list_kind("foreach addcdiv", 3, 4, _in_place("_foreach_addcdiv_", -0.01))
_list_kind("foreach norm", 1, 1, lambda grads, ones: torch.ops.aten._foreach_norm(grads))
_list_kind("foreach unscale", 1, 2, _unscale, torch.float16)


@kind("foreach add to step counts", "other")
def step_counts(t: Tensors) -> Iterator[Case]:
    yield Case("146 0-dim tensors", lambda: ([torch.ones((), device=t.device) for _ in range(146)],), _count_steps)
