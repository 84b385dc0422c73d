"""The RoPE kernel: a module calls one op in place of each rotation, be it a global function or written out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.rope.layouts import rotate
from flag_gems.fused.rope.rope import model_rotary_pos_emb
from flag_gems.models.functions import Function, can_edit, methods_used, with_own_code
from flag_gems.models.inline_rope import InlineRotations
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.patching import Patch, Rewrite, Swap, globals_used, original_class
from flag_gems.models.recognition.calls import match_call
from flag_gems.models.recognition.rotations import (
    Rotation,
    angles,
    by_token,
    match_rotation,
    plain_function,
    rotation_of,
)
from flag_gems.models.recognition.specimen import specimen_of


def _fits(rotation: Rotation, tensors: list[Tensor]) -> bool:
    """Whether the real sizes are those of the layout. Anything else that broadcasts takes the model's own code."""
    q, k, table = tensors[0], tensors[rotation.count - 1], tensors[-1]
    if not rotation.indexed and table.shape != tensors[rotation.count].shape:
        return False
    for dim, name in enumerate(rotation.layout):
        if name != "h" and k.shape[dim] != q.shape[dim]:
            return False
    for dim, name in enumerate(rotation.table_layout):
        size = int(name) if name in "13" else q.shape[rotation.layout.index(name)]
        if table.shape[dim] != size and not (name == "b" and table.shape[dim] == 1):
            return False
    return True


def _rotated(rotation: Rotation, tensors: list[Tensor], keeps_strides: bool) -> Any:
    q, k, (cos, sin) = tensors[0], tensors[rotation.count - 1], angles(rotation, tensors)
    layout, per_feature = rotation.layout, rotation.columns == "feature"
    heads_outer = layout == "bhs" and keeps_strides and rotation.contiguous
    is_usual = (rotation.count, layout, rotation.pairing) == (2, "bhs", "halves") and per_feature and not heads_outer
    if is_usual and rotation.dtype == torch.promote_types(q.dtype, cos.dtype):
        return model_rotary_pos_emb(q, k, cos, sin)
    operands = by_token(q, layout), by_token(k, layout) if rotation.count == 2 else None
    results = rotate(*operands, cos, sin, rotation.pairing, per_feature, False, rotation.dtype, heads_outer)
    results = [each[0] if layout == "sh" else by_token(each, layout) for each in results[: rotation.count]]
    return results[0] if rotation.count == 1 else tuple(results)


def _fused(original: Any, keeps_strides: bool = True) -> Function:
    specimen = specimen_of(plain_function(original))

    def rope(*args: Any, **kwargs: Any) -> Any:
        rotations, tensors = match_call(match_rotation, specimen, None, args, kwargs)
        for rotation in rotations or ():
            if _fits(rotation, tensors):
                return _rotated(rotation, tensors, keeps_strides)
        return original(*args, **kwargs)

    return with_own_code(rope)


def _fused_in_any_strides(original: Any) -> Function:
    """transformers' attention functions take any strides, and spare a copy if tokens come before heads."""
    return _fused(original, keeps_strides=False)


def rotations_in(module: Any) -> dict[str, Rotation | str]:
    """The globals that it calls and that look like rotations, each with what it computes or why we do not know."""
    found = {name: rotation_of(value) for name, value in globals_used(module).items()}
    return {name: each for name, each in found.items() if each is not None}


def _written_out(cls: type) -> Patch:
    edit = InlineRotations(cls, _fused)
    return {name: Rewrite(edit) for name, each in methods_used(cls).items() if can_edit(each) and edit.change(each)}


class RoPEKernel(ModuleKernel):
    type = KernelType.ROPE

    @classmethod
    def examine(cls, module: Any) -> Patch | str | None:
        found = rotations_in(module)
        names = [name for name, each in found.items() if isinstance(each, Rotation)]
        if not names:
            reason = next((f"{name}: {reason}" for name, reason in found.items()), None)
            return _written_out(original_class(module)) or reason
        is_usual = "ALL_ATTENTION_FUNCTIONS" in globals_used(module) and "transformers.models." in module.__module__
        return dict.fromkeys(names, Swap(_fused_in_any_strides if is_usual else _fused))

    @classmethod
    def examine_processor(cls, processor: Any) -> Patch | str | None:
        return cls.examine(processor)
