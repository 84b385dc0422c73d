"""Has TRL's trainers use the fused losses, for a model that has the loss kernel.

TRL never calls the output layer. It hands the layer's weight to one of two autograd functions, and has no extension
point for either. So their `apply` is wrapped, and looks at the weight: that of any other model takes TRL's own code.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fused.loss.chunks import Head, at_temperature
from flag_gems.fused.loss.divergence import fused_linear_divergence
from flag_gems.fused.loss.log_probs import linear_log_probs
from flag_gems.fused.loss.statistics import STATISTICS
from flag_gems.models.kernel import KernelType
from flag_gems.models.patching import is_ours, is_patched, original_class
from flag_gems.runtime.observe import notices

Maybe = Tensor | None
_MODELS: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_SEEN: set[type] = set()


def _has_kernel(weight: Tensor) -> bool:
    for model in list(_MODELS):
        own = getattr(original_class(model).get_output_embeddings(model), "weight", None)
        is_gathered = hasattr(own, "full_tensor") and own.shape == weight.shape  # type: ignore[union-attr]
        if (own is weight or is_gathered) and is_patched(model, KernelType.LOSS):
            return True
    return False


def _head(x: Tensor, weight: Tensor, bias: Maybe) -> Head | None:
    """TRL computes in the dtype of autocast, or else of the hidden states. It gathers DeepSpeed's weights itself."""
    if not all(each is None or (is_ours(each) and not hasattr(each, "ds_id")) for each in (x, weight, bias)):
        return None
    if torch.is_autocast_enabled(x.device.type):
        return Head(x, weight, bias)
    return Head(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def _log_probs(
    hidden: Tensor, weight: Tensor, bias: Maybe, targets: Tensor, temperature: float, chunk_size: int,
    final_logit_softcapping: float | None, logit_scale: float, outputs: tuple[str, ...], support_ids: Maybe,
    score_ids: Maybe,
) -> tuple[Maybe, ...] | None:  # fmt: skip
    head = _head(hidden, weight, bias) if support_ids is None and score_ids is None else None
    if head is None:
        return None
    transform = at_temperature(logit_scale, final_logit_softcapping, temperature)
    kept_tokens = 2 * weight.shape[1]  # their logits take the memory of TRL's float32 gradient of the weight
    log_probs, entropy, _, top, stats = linear_log_probs(head, targets, None, *transform, kept_tokens)
    results = {**dict(zip(STATISTICS, stats)), "entropy": entropy, "is_top1": top == targets}
    names = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    return log_probs, *[results[name] if name in outputs else None for name in names], None


def _divergence(
    student_hidden: Tensor, student_weight: Tensor, student_bias: Maybe, teacher_hidden: Tensor, teacher_weight: Tensor,
    teacher_bias: Maybe, beta: float, temperature: float, student_logit_scale: float,
    student_final_logit_softcapping: float | None, teacher_logit_scale: float,
    teacher_final_logit_softcapping: float | None,
) -> tuple[Tensor, ...] | None:  # fmt: skip
    student = _head(student_hidden, student_weight, student_bias)
    teacher = _head(teacher_hidden, teacher_weight, teacher_bias)
    if student is None or teacher is None:
        return None
    return fused_linear_divergence(
        *student[:2], *teacher[:2], student.bias, teacher.bias, beta=beta, temperature=temperature,
        logit_scale=student_logit_scale, softcap=student_final_logit_softcapping,
        teacher_logit_scale=teacher_logit_scale, teacher_softcap=teacher_final_logit_softcapping,
    )  # fmt: skip


_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("trl.kernels.chunked_logprob", "ChunkedLogProbFunction"): _log_probs,
    ("trl.kernels.chunked_divergence", "ChunkedDivergenceFunction"): _divergence,
}


def _wrap(function: Any, ours: Callable[..., Any]) -> None:
    signature = inspect.signature(function.forward)
    if [*signature.parameters][1:] != [*inspect.signature(ours).parameters]:
        notices.warn(f"this TRL's {function.__name__} has other arguments than in 1.20, so TRL keeps its own loss")
        return

    def apply(cls: Any, *args: Any) -> Any:
        result = None
        if cls is function and _has_kernel(args[1]):
            bound = signature.bind(None, *args)
            bound.apply_defaults()
            result = ours(*bound.args[1:])
        return super(function, cls).apply(*args) if result is None else result

    function.apply = classmethod(apply)


def serve(model: nn.Module) -> None:
    """From now on, TRL's losses of this model are ours. Imports nothing."""
    for (module, name), ours in _FUNCTIONS.items():
        function = getattr(sys.modules.get(module), name, None)
        if function is not None:
            _MODELS.add(model)
            if function not in _SEEN:
                _SEEN.add(function)
                _wrap(function, ours)
