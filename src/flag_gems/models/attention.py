"""The RoPE and flash attention kernels. They share one replacement for an attention module's forward."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from flag_gems.fused.binding import needs_grad
from flag_gems.fused.rope.rope import model_rotary_pos_emb
from flag_gems.models.families import cache_name, recognise
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.origins import are_original
from flag_gems.models.patching import Patch, is_ours, is_unmeasured
from flag_gems.models.projections import project
from flag_gems.ops.attention.own_ops import ATTENTION
from flag_gems.ops.attention.problem import LARGEST_HEAD
from flag_gems.runtime.adapters.torch_private import below_autograd, has_hooks
from flag_gems.runtime.declare import schema_for

_NAMES = """
    shape head_dim q_proj k_proj v_proj o_proj q_norm k_norm view transpose reshape contiguous apply_rotary_pos_emb
    update layer_idx ALL_ATTENTION_FUNCTIONS get_interface config _attn_implementation eager_attention_forward
    training attention_dropout scaling getattr sliding_window attn_logit_softcapping
""".split()


_attention = below_autograd(schema_for(ATTENTION).overload)


def _is_plain(attend: Any, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether the model would call PyTorch's fused attention, only for its result."""
    if is_compiling() or attend.__module__ != "transformers.integrations.sdpa_attention" or "position_bias" in kwargs:
        return False
    is_uniform = q.dtype is k.dtype is v.dtype and q.shape[-1] <= LARGEST_HEAD
    return is_uniform and is_ours(q) and is_ours(k) and not needs_grad(q, k, v)


def _has_own_rope(home: Any) -> bool:
    return are_original(home.__name__, home.apply_rotary_pos_emb, home.rotate_half)


def _norm_heads(attention: Any, norm: nn.Module, x: Tensor) -> Tensor:
    """`x` has tokens before heads. A hook, or a norm that is not ours, gets the order that the model would give it."""
    if hasattr(attention.__class__, "gems_heads_first") and (has_hooks(norm) or not hasattr(norm, "gems_style")):
        return norm(x.transpose(1, 2)).transpose(1, 2)
    return norm(x)


def _forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    # Where the KV cache is called `past_key_values`, a `cache=` is the attention function's, as in `generate_batch`.
    (cache,) = args or (kwargs.pop(self.gems_cache, None),)
    cache = kwargs.pop("past_key_values", cache)  # releases that say `cache` still take this name
    home, config = sys.modules[self.gems_home], self.config
    tokens = hidden_states.shape[:-1]
    by_head = (*tokens, -1, self.head_dim)
    q, k, v = project(hidden_states, self.q_proj, self.k_proj, self.v_proj)
    q, k, v = q.view(by_head), k.view(by_head), v.view(by_head).transpose(1, 2)
    if self.gems_norms_heads:
        q, k = _norm_heads(self, self.q_norm, q), _norm_heads(self, self.k_norm, k)
    cos, sin = position_embeddings
    fuses = hasattr(self.__class__, "gems_rotates") and is_ours(q) and not needs_grad(cos, sin) and _has_own_rope(home)
    q, k = (model_rotary_pos_emb if fuses else home.apply_rotary_pos_emb)(
        q.transpose(1, 2), k.transpose(1, 2), cos, sin
    )
    if cache is not None:
        k, v = cache.update(k, v, self.layer_idx, **({"kwargs": kwargs} if self.gems_cache == "cache" else {}))
    if "sliding_window" in self.gems_options:
        kwargs["sliding_window"] = (self if self.gems_has_window else config).sliding_window
    if "softcap" in self.gems_options:
        kwargs["softcap"] = self.attn_logit_softcapping
    attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, home.eager_attention_forward)
    dropout = self.attention_dropout if self.training else 0.0
    if (
        tokens[-1] == 1
        and hasattr(self.__class__, "gems_decodes")
        and not dropout
        and _is_plain(attend, q, k, v, kwargs)
        and not is_unmeasured(ATTENTION, "attention", q.device)
    ):
        attended, weights = _attention(q, k, v, attention_mask, 0.0, self.scaling, None, None)[0], None
    else:
        attended, weights = attend(self, q, k, v, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs)
    return self.o_proj(attended.reshape(*tokens, -1).contiguous()), weights


def _examine(module: nn.Module, **feature: bool) -> Patch | str:
    family = recognise(module, _NAMES)
    if isinstance(family, str):
        return family
    if family.norms_heads_first:
        feature["gems_heads_first"] = True
    return dict(
        forward=_forward,
        gems_options=family.attention_options,
        gems_cache=cache_name(module),
        gems_norms_heads=hasattr(module, "q_norm"),
        gems_has_window=hasattr(module, "sliding_window"),
        **feature,
    )


class RoPEKernel(ModuleKernel):
    type = KernelType.ROPE

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        if not module.__class__.__name__.endswith(("Attention",)):
            return None
        verdict, home = _examine(module, gems_rotates=True), sys.modules.get(module.__module__)
        if isinstance(verdict, str) or _has_own_rope(home):
            return verdict
        return "something else has replaced apply_rotary_pos_emb"


class FlashAttentionKernel(ModuleKernel):
    """For decoding under `sdpa`. It reads GQA's keys and values in place; with a mask, transformers copies them."""

    type = KernelType.FLASH_ATTENTION

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        if not module.__class__.__name__.endswith(("Attention",)):
            return None
        return _examine(module, gems_decodes=True)
