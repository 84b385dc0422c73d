"""The `forward` of a twin's experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flag_gems.fused.decoding.experts import MOST_CHOICES, decode_experts
from flag_gems.models.decoding.projections import is_small
from flag_gems.models.patching import is_ours
from flag_gems.models.recognition.specimen import Specimen


@dataclass
class ExpertsForward:
    module: Any
    gate: Specimen
    activation: str

    def _takes(self, x: Any, chosen: Any, shares: Any) -> bool:
        weights = self.module.gate_up_proj, self.module.down_proj
        if not (is_small(x) and x.ndim == 2 and all(map(is_ours, (chosen, shares, *weights)))):
            return False
        # With more choices than this, tokens share experts, and it pays to sort them.
        is_sparse = chosen.shape[-1] <= MOST_CHOICES and (len(x) == 1 or 2 * chosen.numel() <= len(weights[0]))
        if not (is_sparse and all(each.dtype is x.dtype and each.is_contiguous() for each in weights)):
            return False
        return self.gate.holds(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 3 or kwargs or not self._takes(*args):
            return self.module.forward(*args, **kwargs)
        x, chosen, shares = (each.contiguous() for each in args)
        weights = self.module.gate_up_proj, self.module.down_proj
        return decode_experts(x, *weights, shares, chosen, self.activation)
