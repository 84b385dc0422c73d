"""The `forward` of a twin's Gated DeltaNet in Qwen3.5's layout: five launches, with the state updated in place."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fused.conv1d import reference as conv_reference
from flag_gems.fused.conv1d.causal import causal_conv1d_update
from flag_gems.fused.recurrence import reference
from flag_gems.fused.recurrence.stepwise import stepwise_recurrence
from flag_gems.models.decoding.probe import cache_name, expect
from flag_gems.models.decoding.projections import project, project_and_add
from flag_gems.models.kernel import KernelType
from flag_gems.models.origins import is_stock
from flag_gems.models.patching import is_ours, is_patched, original_class
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.models.recognition.tracing import isolated
from flag_gems.models.recurrent import in_torch
from flag_gems.runtime.adapters.torch_private import shallow_copy

_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_CHILDREN = {*_PROJECTIONS, "conv1d", "norm", "out_proj"}
_COUNT = "cumulative_length_linear"  # of tokens, in the cache layers of later transformers
_DIFFERS = "it is not projections, a convolution, the gated delta rule and a gated norm"


def is_delta_net(module: nn.Module) -> bool:
    """Whether it may be one. `_prove` decides."""
    is_candidate = is_patched(module, KernelType.LINEAR_ATTENTION) and is_stock(original_class(module).forward)
    return is_candidate and {name for name, _ in module.named_children()} == _CHILDREN


def _mix(module: Any, layer: Any, projected: Any, convolve: Callable[..., Tensor], step: Callable[..., Tensor]) -> Any:
    """Advances the cache's layer by one token, and returns the arguments of the norm."""
    qkv, z, b, a = projected
    state = layer.recurrent_states[0]
    _, heads, key_size, value_size = state.shape
    mixed = convolve(qkv.mT, layer.conv_states[0], module.conv1d.weight.squeeze(1), module.conv1d.bias).mT
    width = (mixed.shape[2] - heads * value_size) // 2
    q, k, v = mixed.split([width, width, heads * value_size], 2)
    q, k, v = q.unflatten(2, (-1, key_size)), k.unflatten(2, (-1, key_size)), v.unflatten(2, (-1, value_size))
    out = step(q, k, v, a, b, state, None, key_size**-0.5, True, module.A_log, module.dt_bias, True, state)
    if hasattr(layer, _COUNT):
        getattr(layer, _COUNT).add_(1)
    return out.view(-1, value_size), z.reshape(-1, value_size)


def _compare(module: Any, x: Tensor, name: str, cache: Any, others: dict[str, Any]) -> None:
    generator, calls = torch.Generator().manual_seed(0), {}

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def stub(key: str, child: Any) -> Any:
        def forward(*args: Tensor) -> Tensor:
            calls[key] = args, random(*args[0].shape[:-1], getattr(child, "out_features", args[0].shape[-1]))
            return calls[key][1].clone()

        return shallow_copy(child, {}, forward)

    def on_host(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: on_host(each) for key, each in value.items()}
        if not isinstance(value, Tensor):
            return value
        return random(2, *value.shape[1:]) if value.is_floating_point() else torch.zeros_like(value, device="cpu")

    stand_in = shallow_copy(module, {key: stub(key, child) for key, child in module.named_children()})
    for owner in (stand_in, stand_in.conv1d):
        vars(owner).update({key: random(*each.shape) for key, each in owner.named_parameters(recurse=False)})
    theirs, cache, x = copy.copy(cache.layers[module.layer_idx]), copy.copy(cache), random(2, *x.shape[1:])
    vars(theirs).update(on_host(vars(theirs)))
    ours, cache.layers = (
        copy.deepcopy(theirs),
        [theirs if i == module.layer_idx else None for i in range(len(cache.layers))],
    )
    result = in_torch(original_class(module).forward)(stand_in, x, **{name: cache}, **others)

    def convolve(*args: Any) -> Tensor:
        return conv_reference.causal_conv1d_update(*args, True)  # type: ignore[call-arg]

    normed = _mix(stand_in, ours, [calls[key][1] for key in _PROJECTIONS], convolve, reference.stepwise_into)
    expected = [[(x,)] * 4, normed, (calls["norm"][1].view(2, 1, -1),), calls["out_proj"][1]]
    found = [[calls[key][0] for key in _PROJECTIONS], calls["norm"][0], calls["out_proj"][0], result]
    for key in ("conv_states", "recurrent_states", _COUNT):
        expected.append(vars(ours).pop(key, None))
        found.append(vars(theirs).pop(key, None))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    expect(vars(ours) == vars(theirs), _DIFFERS)


def _prove(*args: Any) -> None:
    """Runs the module's own code on the host, with random weights and states, beside `_mix`. Raises `Unrecognised`."""
    try:
        with torch.no_grad():
            _compare(*args)
    except Exception as error:  # the stand-ins may not suit the code of another release
        raise Unrecognised(_DIFFERS) from error


@dataclass
class DeltaNetForward:
    module: Any  # a twin that has its class's `forward`
    name: str
    forms: dict[Any, Any]

    def run(self, x: Any, kwargs: dict[str, Any], before: Any = None, residual: Tensor | None = None) -> Tensor | None:
        """residual + module(before(x)), or None if the module's own code must run."""
        module, name = self.module, cache_name(kwargs)
        if not (name and is_ours(x) and x.ndim == 3 and x.shape[1] == 1):
            return None
        others = {key: each for key, each in kwargs.items() if key != name}
        if any(isinstance(each, Tensor) for each in others.values()):  # such as a mask
            return None
        key = (self.name, *kwargs)
        if key not in self.forms:
            self.forms[key] = isolated(_prove, module, x, name, kwargs[name], others)
        if self.forms[key] or not all(map(is_ours, (module.A_log, module.dt_bias, module.conv1d.weight))):
            return None
        projected = project(x, before, [getattr(module, each) for each in _PROJECTIONS])
        layer = kwargs[name].layers[module.layer_idx]
        normed = module.norm(*_mix(module, layer, projected, _convolve, stepwise_recurrence))
        return project_and_add(residual, normed.view(len(x), 1, -1), module.out_proj)

    def __call__(self, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        result = None if args else self.run(hidden_states, kwargs)
        return self.module.forward(hidden_states, *args, **kwargs) if result is None else result


def _convolve(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return causal_conv1d_update(x, state, weight, bias, "silu")
