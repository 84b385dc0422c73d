"""The launches of the chunked recurrence, and the scratch that they pass to each other."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.recurrence.channel_gate import (
    Scaling,
    gems_recurrence_channel_gradients,
    gems_recurrence_channel_prepare,
)
from flag_gems.fused.recurrence.gradients import Gradients, gems_recurrence_gradients, gems_recurrence_sum_heads
from flag_gems.fused.recurrence.operands import as_heads, checked_lengths, checked_sizes, form_of
from flag_gems.fused.recurrence.prepare import gems_recurrence_prepare
from flag_gems.fused.recurrence.reference import chunk_size, slot_count
from flag_gems.fused.recurrence.scan import Prepared
from flag_gems.fused.recurrence.tiles import FACTORS
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

Spec = TensorSpec


class Chunks:
    """One call, checked and cut into chunks. Creating it launches the part that needs no state.

    A dot of 64 rows is never narrower than 64: with 32 columns, Triton 3.6 gave wrong results on Hopper.
    """

    def __init__(
        self, p: PlanBuilder, operands: tuple[Spec, ...], initial: Spec | None, cu_seqlens: Spec | None,
        scale: Number, l2norm: bool, delta: bool, saves: int,
    ) -> None:  # fmt: skip
        q, k, v, g, beta = operands
        self.p, self.dtype, self.chunk = p, v.dtype, chunk_size(v, g)
        self.sizes = checked_sizes(q, k, v, g, beta, [initial], cu_seqlens)
        valid(saves in (0, self.chunk), "saves must be 0 or the chunk size for these operands")
        supported(delta or g.ndim == 3, "a gate for each channel without the delta rule")
        self.form, self.per_channel = form_of(k, v, g, self.chunk, l2norm, delta), g.ndim == 4
        self.programs = slot_count(v, cu_seqlens, self.chunk) * self.sizes.heads
        lengths = checked_lengths(p, cu_seqlens, self.sizes)
        self.layout: dict[str, Any] = dict(cu_seqlens=lengths, sizes=Opaque(self.sizes), form=self.form)
        self.inputs: dict[str, Any] = dict(q=as_heads(p, q), k=as_heads(p, k), **self.layout)
        self.scale = scale.as_float()
        self.gates = dict(g=as_heads(p, g), beta=as_heads(p, beta))
        scores = p.empty((self.programs, self.chunk, self.chunk), v.dtype)
        inverse = p.empty(scores.shape, v.dtype) if delta else scores
        self.factors = p.empty((self.programs, 2 if self.per_channel else FACTORS.value, self.chunk), torch.float32)
        self.scan_inputs = (
            self._prepare_channels(inverse, scores, g) if self.per_channel else self._prepare(inverse, scores)
        )

    def _prepare(self, inverse: Spec, scores: Spec) -> dict[str, Any]:
        self.p.launch(
            gems_recurrence_prepare, self.programs,
            inverse=inverse, scores=scores, factors=self.factors, scale=self.scale, **self.inputs, **self.gates,
            **self.p.config("recurrence_prepare", dict(num_warps=4), dtype=self.dtype),
        )  # fmt: skip
        prepared = Prepared(inverse, scores, self.factors)
        return dict(q=self.inputs["q"], k=self.inputs["k"], k_write=None, prepared=prepared, **self.layout)

    def _prepare_channels(self, inverse: Spec, scores: Spec, g: Spec) -> dict[str, Any]:
        p, width = self.p, self.form.BLOCK_K.value
        prepared = Prepared(inverse, scores, p.empty((self.programs, width), torch.float32))
        q_read, k_read, k_write = (as_heads(p, p.empty(g.shape, self.dtype)) for _ in range(3))
        default = dict(BLOCK=min(2 * self.chunk, width), num_warps=self.chunk // 16, num_stages=1)
        p.launch(
            gems_recurrence_channel_prepare, self.programs,
            prepared=prepared, scales=self.factors, scale=self.scale, q_read=q_read, k_read=k_read, k_write=k_write,
            **self.inputs, **self.gates, **p.config("recurrence_channel_prepare", default, dtype=self.dtype),
        )  # fmt: skip
        layout = {**self.layout, "sizes": Opaque(self.sizes._replace(group=1))}
        return dict(q=q_read, k=k_read, k_write=k_write, prepared=prepared, **layout)

    def scan(self, kernel: Any, name: str, **arguments: Any) -> None:
        """Narrow blocks shorten a step, but each loads all of q and k. So they widen until all run at once."""
        hardware, pairs = self.p.hardware, self.sizes.sequences * self.sizes.heads
        keys, values = self.form.BLOCK_K.value, self.form.V.value
        block, widest = 16, min(self.chunk, values, 8192 // keys)
        while 2 * block <= widest and pairs * cdiv(values, block) > hardware.sm_count:
            block *= 2
        stage_bytes = self.chunk * ((2 + self.per_channel) * keys + 2 * self.chunk + block + 8) * self.dtype.itemsize
        is_prefetch_deep = self.chunk == 32 and pairs * cdiv(values, block) <= hardware.sm_count
        stages = min((hardware.shared_memory - block * keys * 4) // stage_bytes, 5 if is_prefetch_deep else 3)
        default = dict(BLOCK_V=block, STAGES=max(stages, 1), num_warps=4)
        config = self.p.config(name, default, pairs=pairs, block=block, chunk=self.chunk, dtype=self.dtype)
        self.p.launch(kernel, pairs * cdiv(values, config["BLOCK_V"]), **arguments, **self.scan_inputs, **config)

    def gradients(self, grads: Gradients, **scanned: Any) -> None:
        p, width = self.p, self.form.K.value
        undoes_norm = self.per_channel and self.form.L2NORM.value
        parts = grads
        if self.sizes.group > 1 or undoes_norm:
            shape = (*grads.beta.shape, width)
            parts = grads._replace(q=p.empty(shape, self.dtype), k=p.empty(shape, self.dtype))
        if self.per_channel:
            default = dict(BLOCK=self.chunk, num_warps=self.chunk // 16, num_stages=2)
            config = p.config("recurrence_channel_gradients", default, dtype=self.dtype)
            blocks = cdiv(width, config["BLOCK"])
            parts = parts._replace(beta=p.empty((*grads.beta.shape, blocks), torch.float32))
            p.launch(
                gems_recurrence_channel_gradients, self.programs * blocks,
                grads=parts, scaling=Scaling(self.factors, self.scale),
                **scanned, **self.inputs, **self.gates, **config,
            )  # fmt: skip
            self._sum(grads.beta, parts.beta, None, 1, blocks)
        else:
            p.launch(
                gems_recurrence_gradients, self.programs,
                grads=parts, factors=self.factors, scale=self.scale, BLOCK_V=self.chunk, **scanned, **self.inputs,
                **p.config("recurrence_gradients", dict(num_warps=4, num_stages=1), dtype=self.dtype),
            )  # fmt: skip
        if parts.q is not grads.q:
            self._sum(grads.q, parts.q, self.inputs["q"] if undoes_norm else None, width, self.sizes.group)
            self._sum(grads.k, parts.k, self.inputs["k"] if undoes_norm else None, width, self.sizes.group)

    def _sum(self, total: Spec, parts: Spec, x: Any, width: int, group: int) -> None:
        block, rows = next_power_of_2(width), total.numel // width
        self.p.launch(
            gems_recurrence_sum_heads, cdiv(rows, 2048 // block),
            out=total, parts=parts, x=x, rows=Opaque(rows), sizes=Opaque(self.sizes._replace(group=group)),
            WIDTH=width, ROWS=2048 // block, BLOCK=block,
        )  # fmt: skip
