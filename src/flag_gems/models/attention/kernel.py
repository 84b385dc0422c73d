"""The flash attention kernel: our attention function, in place of transformers' `sdpa` and `eager` ones.

It reads GQA's keys and values in place, and takes packed, padded and sliding-window batches without a square mask.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from flag_gems.models.attention.deferred import Deferred, resolved
from flag_gems.models.attention.eager import is_plain
from flag_gems.models.attention.masks import Mask, describing, forward_making_masks, is_mask_maker
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.origins import are_original, is_stock
from flag_gems.models.patching import Patch, Swap, globals_used, is_ours, is_unmeasured
from flag_gems.ops.attention.autograd import attend
from flag_gems.ops.attention.functional import autocast
from flag_gems.ops.attention.own_ops import ATTENTION
from flag_gems.ops.attention.problem import LARGEST_HEAD, recurs
from flag_gems.runtime.adapters.torch_private import result_hooks
from flag_gems.runtime.planning import ambient

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
SDPA_HOME = "transformers.integrations.sdpa_attention"
_LOOKED_UP = ("output_attentions", "softcap")  # some releases of `sdpa` warn or raise for these keywords
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> bool:
    if not (is_ours(q) and is_ours(k) and is_ours(v) and q.ndim == k.ndim == v.ndim == 4 and q.numel() and k.numel()):
        return False
    shapes_match = k.shape[:3] == v.shape[:3] and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
    if not shapes_match or q.shape[1] % k.shape[1] or max(q.shape[3], v.shape[3]) > LARGEST_HEAD:
        return False
    if mask is not None:
        whole = (*q.shape[:3], k.shape[2])
        if not (is_ours(mask) or isinstance(mask, Mask)) or mask.ndim != 4 or mask.device != q.device:
            return False
        if mask.dtype not in (torch.bool, torch.float32, q.dtype) or any(
            a not in (1, b) for a, b in zip(mask.shape, whole)
        ):
            return False
    return q.dtype is k.dtype is v.dtype and q.dtype in _DTYPES


def _mask_options(mask: Any, q: Tensor, k: Tensor, averages: bool) -> dict[str, Any]:
    """`averages`: a query whose keys are all padding must average them, as it does in `eager` without sinks."""
    if isinstance(mask, Mask) and not mask.may_have_changed() and mask.shape == (len(q), 1, q.shape[2], k.shape[2]):
        pattern = mask.pattern
        if not (averages and pattern.has_empty_rows):
            return dict(pattern.lengths, window=(pattern.left, pattern.right))
    return dict(mask=resolved(mask))


def _sdpa_options(
    stock: Any, module: nn.Module, q: Tensor, k: Tensor, mask: Any, kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """None leaves the call to stock, and so to routing if the library is on."""
    if any(kwargs.get(name) and name in stock.__code__.co_consts for name in _LOOKED_UP):
        return None
    # Context parallelism, for one, replaces PyTorch's function.
    if kwargs.get("position_bias") is not None or not inspect.isbuiltin(F.scaled_dot_product_attention):
        return None
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    is_sparse = isinstance(mask, Mask) and (mask.pattern.left is not None or mask.pattern.sequence_ids is not None)
    if (
        q.shape[2] > 1
        and not is_sparse
        and (q.dtype is torch.float32 or (mask is None and recurs(q.shape, k.shape[2])))
    ):
        return None  # there is little to skip, and stock's kernels may be faster
    if mask is None:
        return dict(window=(None, 0 if is_causal and q.shape[2] > 1 else None))
    return _mask_options(mask, q, k, averages=False)


def _eager_options(
    stock: Any, module: nn.Module, q: Tensor, k: Tensor, mask: Any, kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    wants_weights = kwargs.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", 0)
    sinks = kwargs.get("s_aux")
    if wants_weights or kwargs.get("scaling") is None or (mask is not None and mask.dtype is torch.bool):
        return None
    # A user's hook may want the weights and their gradient. Those of transformers only serve `output_attentions`.
    if not all(map(is_stock, result_hooks(module))):
        return None
    if sinks is not None and not (is_ours(sinks) and sinks.shape == q.shape[1:2] and sinks.is_contiguous()):
        return None
    if not is_plain(stock, module, q.shape[1] != k.shape[1], kwargs):
        return None
    return _mask_options(mask, q, k, averages=sinks is None) | dict(sinks=sinks, softcap=kwargs.get("softcap") or 0.0)


def _run(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """The result is (batch, tokens, heads, size)."""
    batch, heads, queries, _ = q.shape
    if "cu_seqlens" in options and batch > 1:
        q, k, v = (x.transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2) for x in (q, k, v))
    return attend(q, k, v, **options)[0].transpose(1, 2).contiguous().view(batch, queries, heads, -1)


def _attention(stock: Any, is_eager: bool, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Models pass the query, key and value by position, and the mask after them or as `attention_mask`."""
    if len(args) != 4 - ("attention_mask" in kwargs) or is_compiling():
        return stock(module, *args, **kwargs)
    mask = kwargs.pop("attention_mask") if len(args) == 3 else args[3]
    q, k, v = given = args[:3]
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (autocast(each, q.device.type) for each in given)
    dropout, options = kwargs.get("dropout", 0.0), None
    # Our dropout mask is not stock's, so under the default policy a seed would no longer give the same run.
    may_drop = not dropout or (ambient.policy != "fastest" and (module.training or not is_eager))
    if may_drop and _fits(q, k, v, mask) and not is_unmeasured(ATTENTION, "attention", q.device):
        options = (_eager_options if is_eager else _sdpa_options)(stock, module, q, k, mask, kwargs)
    if options is None:
        return stock(module, *given, resolved(mask), **kwargs)
    out, weights = _run(q, k, v, options | dict(dropout_p=dropout, scale=kwargs.get("scaling"))), None
    if is_eager:  # for model code that reads them
        shape = (*q.shape[:3], k.shape[2])
        weights = Deferred.of(lambda: stock(module, *given, resolved(mask), **kwargs)[1], shape, q.dtype, q.device)
    return out, weights


class FlashInterface:
    """transformers' `AttentionInterface`, with our function around `sdpa` and `eager`."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __contains__(self, name: str) -> bool:
        return name in self._original

    def __getitem__(self, name: str) -> Any:
        return self._wrapped(name, self._original[name], None)

    def get_interface(self, name: str, default: Callable[..., Any]) -> Any:
        return self._wrapped(name, self._original.get_interface(name, default), default)

    @staticmethod
    def _wrapped(name: str, stock: Any, eager: Any) -> Any:
        if is_compiling() or not (stock is eager or (name == "sdpa" and are_original(SDPA_HOME, stock))):
            return stock
        return functools.partial(_attention, stock, stock is eager)


class FlashAttentionKernel(ModuleKernel):
    """Patches the modules that call the attention interface, and those that make their masks."""

    type = KernelType.FLASH_ATTENTION

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        used = globals_used(module)
        patch: Patch = {name: Swap(describing) for name, value in used.items() if is_mask_maker(value)}
        if patch:
            patch["gems_forward"] = forward_making_masks
        if _INTERFACE in used:
            patch[_INTERFACE] = Swap(FlashInterface)
        return patch or None
