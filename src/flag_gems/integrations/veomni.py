"""Importing this lets VeOmni's config name `flag_gems` as the implementation of its norm, RoPE, MLP and loss."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from veomni.ops.kernel_registry import KERNEL_REGISTRY, HardwareRequirement, KernelSpec
from veomni.ops.kernels import cross_entropy

from flag_gems import fused

NAME = "flag_gems"


def _rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Any = None, unsqueeze_dim: int = 1
) -> tuple[Tensor, ...]:
    """`unsqueeze_dim` is that of the heads."""
    if unsqueeze_dim == 1:
        return fused.model_rotary_pos_emb(q, k, cos, sin)
    q, k = (each.movedim(unsqueeze_dim, 1) for each in (q, k))
    return tuple(each.movedim(1, unsqueeze_dim) for each in fused.model_rotary_pos_emb(q, k, cos, sin))


def _swiglu(mlp: Any, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    is_silu = type(mlp.act_fn) is nn.SiLU or type(mlp.act_fn).__name__ == "SiLUActivation"
    return mlp.down_proj(fused.silu_and_mul(gate, up) if is_silu else mlp.act_fn(gate) * up)


def _cross_entropy(
    logits: Tensor | None, labels: Tensor, vocab_size: int, num_items_in_batch: Any = None, ignore_index: int = -100,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """A model passes its logits, or else the hidden states and the weight."""
    options = dict(reduction="mean" if num_items_in_batch is None else "sum", ignore_index=ignore_index)
    if logits is None:
        loss = fused.fused_linear_cross_entropy(kwargs["hidden_states"], kwargs["weights"], labels, **options)
    else:
        loss = fused.cross_entropy_loss(logits, labels, **options)
    return loss if num_items_in_batch is None else loss / num_items_in_batch, logits


_KERNELS: dict[tuple[str, str], Callable[..., Any]] = {
    ("rms_norm", "standard"): fused.model_rms_norm,
    ("rms_norm", "unweighted"): fused.model_rms_norm,
    ("rms_norm", "qwen3_5"): functools.partial(fused.model_rms_norm, style="gemma"),
    ("rotary_pos_emb", "full"): _rotate,
    ("rotary_pos_emb", "partial"): _rotate,
    ("swiglu_mlp", "standard"): _swiglu,
    ("cross_entropy_loss", "causal"): functools.partial(cross_entropy.ForCausalLMLoss, cross_entropy_fn=_cross_entropy),
    ("cross_entropy_loss", "seq_cls"): functools.partial(
        cross_entropy.ForSequenceClassificationLoss, cross_entropy_fn=_cross_entropy
    ),
}
for (_op, _variant), _kernel in _KERNELS.items():
    KERNEL_REGISTRY.register(KernelSpec(NAME, _op, _variant, lambda kernel=_kernel: kernel, HardwareRequirement("any")))

# Besides the registry, VeOmni looks the loss up in a closed list.
_resolve = cross_entropy._resolve_cross_entropy_fn
cross_entropy._resolve_cross_entropy_fn = lambda name: _cross_entropy if name == NAME else _resolve(name)
