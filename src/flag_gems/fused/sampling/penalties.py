"""Repetition penalties on a batch's logits."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines import maths
from flag_gems.engines.elementwise import map_elements
from flag_gems.fused.binding import forward_only
from flag_gems.fused.rows import writes
from flag_gems.fused.sampling import reference
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import TensorSpec


@triton.jit
def _penalise(logit, penalty, in_prompt, in_output):
    return tl.where(in_prompt | in_output, tl.where(logit > 0, maths.divide(logit, penalty), logit * penalty), logit)


@op(
    "flag_gems::penalise(Tensor(a!) logits, Tensor in_prompt, Tensor in_output, Tensor penalties) -> ()",
    reference=reference.penalise,
    name="apply_repetition_penalties",
    dtypes=FLOATS,
    opinfos=[],
)
def plan(
    p: PlanBuilder, logits: TensorSpec, in_prompt: TensorSpec, in_output: TensorSpec, penalties: TensorSpec
) -> None:
    valid(logits.ndim == 2 and penalties.shape == logits.shape[:1], "logits must be (S, V), and penalties (S,)")
    for mask in (in_prompt, in_output):
        valid(mask.shape == logits.shape and mask.dtype is torch.bool, "a mask must be bool, and shaped as the logits")
    writes(p, logits)
    casts = [*[(None, compute_type(logits.dtype))] * 2, (None, None), (None, None)]
    operands = (logits, penalties.unsqueeze(1), in_prompt, in_output)
    map_elements(p, _penalise, [logits], operands, label="repetition_penalties", casts=casts)


_penalise_in_place = forward_only("penalise")


def apply_repetition_penalties(
    logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor
) -> None:
    """In place: where either mask is set, divide a positive logit by its row's penalty, and multiply any other."""
    _penalise_in_place(logits, prompt_mask, output_mask, repetition_penalties)
