"""Checks that a model's `eager_attention_forward` is plain attention, with the sinks and the softcap that it is given.

Each model has its own copy of that function, and gpt-oss has no other. It runs once on small tensors on the CPU, whose
scores are large enough to show a clamp or a cap.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.models.recognition.tracing import isolated
from flag_gems.ops.attention import reference

_HEADS, _GROUP, _SIZE = 6, 2, 8
_verdicts: dict[tuple[Any, ...], bool] = {}


class _StandIn:
    """The module's settings, with the probe's sinks and sizes. Any other tensor or child is out of reach."""

    training = False

    def __init__(self, module: nn.Module, sinks: Tensor | None, /, **own: Any) -> None:
        self._module, self._sinks, self._own = module, sinks, own

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, (Tensor, nn.Module)) and value is not self._sinks:
            raise ValueError(f"it reads {name}")
        return self._own["sinks"] if isinstance(value, Tensor) else self._own.get(name, value) if value else value


def _agrees(eager: Callable[..., Any], module: nn.Module, group: int, kwargs: dict[str, Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    q, k, v, mask, sinks = (
        torch.randn(shape, generator=generator)
        for shape in [(2, _HEADS, 9, _SIZE), *[(2, _HEADS // group, 11, _SIZE)] * 2, (2, 1, 9, 11), (_HEADS,)]
    )
    q *= torch.logspace(-1, 2.5, 9)[:, None]
    own_sinks = None if kwargs.get("s_aux") is None else sinks
    stand_in = _StandIn(module, kwargs.get("s_aux"), sinks=own_sinks, num_key_value_groups=group)
    settings = {name: value for name, value in kwargs.items() if not isinstance(value, Tensor)}
    settings |= dict(scaling=0.3, dropout=0.0) | ({} if own_sinks is None else dict(s_aux=own_sinks))
    try:
        out, weights = eager(stand_in, q, k, v, mask, **settings)
    except Exception:  # the code is anyone's, and the probe may not suit it
        return False
    rules = reference.Rules(mask, 0.3, softcap=kwargs.get("softcap") or 0.0)
    expected = reference.attend(q, k, v, rules, sinks=own_sinks)[0].transpose(1, 2)
    is_alike = isinstance(weights, Tensor) and (out.shape, weights.shape) == (expected.shape, (*q.shape[:3], 11))
    return is_alike and torch.allclose(out, expected, atol=1e-3)


def is_plain(eager: Callable[..., Any], module: nn.Module, is_grouped: bool, kwargs: dict[str, Any]) -> bool:
    """`kwargs` are those of a call. A tensor among them that the function reads, other than `s_aux`, rules it out."""
    code = getattr(eager, "__code__", None)
    if code is None:
        return False
    read = {name for name in kwargs if name in code.co_varnames or name in code.co_consts} - {"scaling", "dropout"}
    if any(isinstance(kwargs[name], Tensor) for name in read - {"s_aux"}):
        return False
    settings = [repr(kwargs[name]) for name in sorted(read - {"s_aux"})]
    key = eager, type(module), is_grouped, kwargs.get("s_aux") is None, kwargs.get("softcap"), *settings
    if key not in _verdicts:
        _verdicts[key] = isolated(_agrees, eager, module, _GROUP if is_grouped else 1, kwargs) is True
    return _verdicts[key]
