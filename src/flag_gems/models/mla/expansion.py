"""Makes `expand_kv` lazy: its keys and values are computed only if something other than our attention reads them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from flag_gems.fused.binding import needs_grad
from flag_gems.models.attention.deferred import Deferred
from flag_gems.models.decoding.projections import LinearForward, forward_of
from flag_gems.models.patching import is_ours, is_plain_linear, original_class
from flag_gems.runtime.adapters.torch_private import has_hooks, shallow_copy

METHOD, PROJECTION = "expand_kv", "kv_b_proj"
_SOURCE = "gems_expansion"
_LINEAR_CLASSES = {("peft.tuners.lora.layer", "Linear"), ("transformers.integrations.finegrained_fp8", "FP8Linear")}


class Expansion(NamedTuple):
    """For each head, key = cat(latents @ up.T, ropes) and value = latents @ down.T."""

    latents: Tensor  # [batch, tokens, size]
    ropes: Tensor
    projection: nn.Module
    sizes: tuple[int, int]  # of each head's two matrices

    def matrices(self) -> tuple[Tensor, ...]:
        """Both are [heads, size, latent]. An adapted or quantised layer gives its matrix for the identity."""
        latent = self.latents.shape[2]
        if is_plain_linear(layer := _without_twin(self.projection)):
            weight = layer.weight
        else:
            weight = self.projection(torch.eye(latent, dtype=self.latents.dtype, device=self.latents.device)).T
        return weight.unflatten(0, (-1, sum(self.sizes))).split(self.sizes, 1)


class _Expanded(Deferred):
    """A cache that stores expanded keys appends the prompt's to nothing. That copy has the same latents."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.cat and args and isinstance(last := args[0][-1], cls) and result.shape == last.shape:
            setattr(result, _SOURCE, vars(last).get(_SOURCE))
        return result


def take_expansion(keys: Tensor, values: Tensor) -> Expansion | None:
    """What these are the keys and the values of. They forget it, so that a cache does not keep the latents."""
    first, second = (vars(each).pop(_SOURCE, None) or (None, None) for each in (keys, values))
    is_changed = any(isinstance(each, Deferred) and each.may_have_changed() for each in (keys, values))
    return first[0] if first[0] is second[0] and (first[1], second[1]) == (0, 1) and not is_changed else None


def _without_twin(layer: Any) -> Any:
    forward = forward_of(layer, LinearForward)
    return forward.module if forward else layer


def _is_linear(layer: Any) -> bool:
    """Whether it multiplies by a matrix and does no more."""
    layer = _without_twin(layer)
    cls = original_class(layer)
    if not is_plain_linear(layer):
        if (cls.__module__, cls.__name__) not in _LINEAR_CLASSES or layer.training or has_hooks(layer):
            return False
        if hasattr(layer, "base_layer"):
            parts = (layer.base_layer, *layer.lora_A.values(), *layer.lora_B.values())
            return not layer.lora_variant and all(map(_is_linear, parts))
    return layer.bias is None


def _expand_lazily(module: Any, own: Callable[..., Any], latents: Tensor, ropes: Tensor) -> tuple[Tensor, ...]:
    layer, sizes = getattr(module, PROJECTION), (module.qk_nope_head_dim, module.v_head_dim)
    fits = is_ours(latents) and is_ours(ropes) and latents.ndim == 4 and latents.shape[:3] == ropes.shape[:3]
    if not (fits and latents.shape[1] == 1 and _is_linear(layer)) or needs_grad(latents, ropes, *layer.parameters()):
        return own(module, latents, ropes)
    expansion = Expansion(latents[:, 0], ropes[:, 0], layer, sizes)
    both, kind = functools.cache(lambda: own(module, latents, ropes)), latents.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else latents.dtype
    shape, results = (len(latents), layer.out_features // sum(sizes), latents.shape[2]), []
    for which, size in enumerate((sizes[0] + ropes.shape[3], sizes[1])):
        results.append(_Expanded.of(lambda which=which: both()[which], (*shape, size), dtype, latents.device))  # type: ignore[misc]
        setattr(results[-1], _SOURCE, (expansion, which))
    return tuple(results)


def lazily(own: Callable[..., Any]) -> Callable[..., Any]:
    def expand_kv(self: Any, *args: Any, **kwargs: Any) -> Any:
        # In training, a checkpoint's first pass has no gradients, and must round as its second does.
        if is_compiling() or self.training or len(args) != 2 or kwargs or self.config._attn_implementation != "sdpa":
            return own(self, *args, **kwargs)
        return _expand_lazily(self, own, *args)

    return expand_kv


def only_rearranges(module: Any) -> bool:
    """Whether the module's `expand_kv` is an `Expansion`. Run it in `isolated`."""
    generator, seen = torch.Generator().manual_seed(0), []
    try:
        layer, sizes = getattr(module, PROJECTION), [module.qk_nope_head_dim, module.v_head_dim]
        latents, ropes, projected = (
            torch.randn(2, 1, 3, size, generator=generator) * torch.tensor([[1e-6], [1], [1e6]])
            for size in (layer.in_features, module.qk_rope_head_dim, layer.out_features)
        )

        def project(x: Tensor) -> Tensor:
            seen.append(x.clone())
            return projected.clone().view(*x.shape[:-1], -1)

        stand_in = shallow_copy(module, {PROJECTION: shallow_copy(layer, {}, project)})
        keys, values = getattr(original_class(module), METHOD)(stand_in, latents.clone(), ropes.clone())
        up, down = projected.view(2, 3, -1, sum(sizes)).transpose(1, 2).split(sizes, 3)
        expected = torch.cat([up, ropes.expand(-1, up.shape[1], -1, -1)], 3)
        is_projected = len(seen) == 1 and torch.equal(seen[0].flatten(), latents.flatten())
        return is_projected and torch.equal(keys, expected) and torch.equal(values, down)
    except Exception:  # the code is anyone's, and the probe may not suit it
        return False
