"""Connectionist temporal classification (Graves et al., 2006), by the forward-backward algorithm in log space.

A target of L labels has 2L + 1 states: a blank before each label, and one at the end. With + as logaddexp,

    blank[t, i] = (blank[t-1, i] + label[t-1, i-1]) * p[t, blank]
    label[t, i] = (label[t-1, i] + blank[t-1, i] + label[t-1, i-1] unless the two labels are equal) * p[t, target[i]]

A program walks through the frames of one sample with all its states in registers, so a frame costs one shift of `label`
among the threads. The log-probabilities are loaded AHEAD frames before their use. Beta is the same recursion with
the frames and the labels reversed.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer, Pointer
from flag_gems.engines.maths import libdevice

_NEVER = tl.constexpr(float("-inf"))


class Batch(NamedTuple):
    log_probs: Pointer  # [frames, samples, classes]
    frame_stride: Integer
    sample_stride: Integer
    class_stride: Integer
    targets: Pointer
    target_stride: Integer  # between samples, or 0 if their targets are concatenated
    label_stride: Integer
    lengths: Pointer  # [3, samples]: the frames and the labels of each sample, and the position of its first label
    frames: Integer
    samples: Integer
    classes: Integer
    states: Integer  # of the longest target: the last dim of alpha and beta
    blank: Integer


@triton.jit
def _lengths(batch, sample):
    at = batch.lengths + sample
    return tl.load(at).to(tl.int32), tl.load(at + batch.samples).to(tl.int32)


@triton.jit
def _labels(batch, sample, positions, wanted):
    positions = positions + tl.load(batch.lengths + 2 * batch.samples + sample)
    labels = tl.load(batch.targets + sample * batch.target_stride + positions * batch.label_stride, wanted, 0)
    is_class = (labels >= 0) & (labels < batch.classes)
    tl.device_assert(is_class, "a target is out of range")
    return tl.where(is_class, labels, 0).to(tl.int64)


@triton.jit
def _log_add(a, b, c):
    """log(exp(a) + exp(b) + exp(c)). The sum lies between 1 and 3, so the hardware's `exp` is exact enough."""
    top = tl.maximum(tl.maximum(a, b), c)
    top = tl.where(top == _NEVER, 0.0, top)
    return libdevice.log(tl.exp(a - top) + tl.exp(b - top) + tl.exp(c - top)) + top


@triton.jit
def _emissions(of_blank, of_labels, first, last, step, AHEAD: tl.constexpr):
    loaded = ()
    for k in tl.static_range(AHEAD):
        at = tl.minimum(first + k, last) * step
        loaded = loaded + (tl.load(of_blank + at), tl.load(of_labels + at))
    return loaded


@triton.jit(debug=True)
def gems_ctc_recursion(table, losses, batch, is_beta, BLOCK: tl.constexpr, AHEAD: tl.constexpr):
    """Writes alpha and `losses`, or beta, to `table`: [samples, frames, states]."""
    dtype: tl.constexpr = table.dtype.element_ty
    sample = tl.program_id(0).to(tl.int64)
    frames, count = _lengths(batch, sample)
    i, reverse = tl.arange(0, BLOCK), is_beta != 0  # 1-d: Triton would give each warp a copy of a 2-d gather's rows
    position, previous = tl.where(reverse, count - 1 - i, i), tl.maximum(i - 1, 0)
    labels = _labels(batch, sample, position, i < count)
    may_skip = labels != tl.gather(labels, previous, 0)
    last = tl.maximum(frames - 1, 0)
    origin, direction = tl.where(reverse, last, 0).to(tl.int64), tl.where(reverse, -1, 1).to(tl.int64)
    of_sample = batch.log_probs + sample * batch.sample_stride + origin * batch.frame_stride
    of_blank, of_labels = (
        of_sample + batch.blank.to(tl.int64) * batch.class_stride,
        of_sample + labels * batch.class_stride,
    )
    table += (sample * batch.frames + origin) * batch.states
    blank_at = tl.where(reverse & (i <= count), 2 * (count - i), 2 * i)
    label_at = tl.where(reverse & (i < count), 2 * position, 2 * i) + 1

    never = tl.full((BLOCK,), _NEVER, dtype)
    blank, label = tl.where(i == 0, 0.0, never), never
    ahead = _emissions(of_blank, of_labels, 0, last, direction * batch.frame_stride, AHEAD)
    for first in range(0, frames, AHEAD):
        emitted = ahead
        ahead = _emissions(of_blank, of_labels, first + AHEAD, last, direction * batch.frame_stride, AHEAD)
        for k in tl.static_range(AHEAD):
            is_frame = first + k < frames
            before = tl.where(i > 0, tl.gather(label, previous, 0), never)
            new_label = _log_add(label, blank, tl.where(may_skip, before, never)) + emitted[2 * k + 1]
            blank = tl.where(is_frame & (i <= count), _log_add(blank, before, never) + emitted[2 * k], blank)
            label = tl.where(is_frame & (i < count), new_label, label)
            row = table + (first + k) * direction * batch.states
            tl.store(row + blank_at, blank, is_frame & (blank_at < batch.states))
            tl.store(row + label_at, label, is_frame & (label_at < batch.states))
    if is_beta == 0:
        ends = _log_add(blank, tl.where(i > 0, tl.gather(label, previous, 0), never), never)
        tl.store(losses + sample + 0 * i, -ends, i == count)
        start, end = frames.to(tl.int64) * batch.states, batch.frames.to(tl.int64) * batch.states
        for at in range(start, end, BLOCK):  # stock's backward pass reads the frames past the end
            tl.store(table + at + i, never, at + i < end)


@triton.jit(debug=True)
def gems_ctc_gradient(
    out, grad, grad_stride, losses, alpha, beta, batch, zeroes_infinity,
    FRAMES: tl.constexpr, LABELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    """out[t, sample, c] = grad * (p[t, c] - the share of the paths that emit c at t), for FRAMES frames of a sample.

    As in stock, that is the gradient by the logits, which `log_softmax`'s backward leaves as it is.
    """
    program = tl.program_id(0).to(tl.int64)
    frame, sample = program // batch.samples * FRAMES + tl.arange(0, FRAMES)[:, None], program % batch.samples
    frames, count = _lengths(batch, sample)
    loss = tl.load(losses + sample)
    scale = tl.load(grad + sample * grad_stride) + loss * 0.0  # NaN if no path is possible
    counts = (frame < frames) & ((loss != float("inf")) | (zeroes_infinity == 0))
    log_probs = batch.log_probs + frame * batch.frame_stride + sample * batch.sample_stride
    out += (frame * batch.samples + sample) * batch.classes
    for first in range(0, batch.classes, CLASSES):
        c = first + tl.arange(0, CLASSES)[None, :]
        log_p = tl.load(log_probs + c.to(tl.int64) * batch.class_stride, counts & (c < batch.classes), 0.0)
        tl.store(
            out + c, tl.where(counts, libdevice.exp(log_p) * scale, 0.0), (frame < batch.frames) & (c < batch.classes)
        )
    tl.debug_barrier()
    i = tl.arange(0, LABELS)[None, :]
    at = (sample * batch.frames + frame) * batch.states + 2 * i
    labels, wanted = _labels(batch, sample, i, i < count), counts & (i < count)
    paths = tl.load(alpha + at + 1, wanted, 0.0) + tl.load(beta + at + 1, wanted, 0.0)
    shares = libdevice.exp(paths + loss - tl.load(log_probs + labels * batch.class_stride, wanted, 0.0))
    tl.atomic_add(out + labels, -shares * scale, wanted, sem="relaxed")
    wanted = counts & (i <= count)
    paths = tl.load(alpha + at, wanted, _NEVER) + tl.load(beta + at, wanted, _NEVER)
    shares = libdevice.exp(
        paths + loss - tl.load(log_probs + batch.blank.to(tl.int64) * batch.class_stride, counts, 0.0)
    )
    tl.atomic_add(out + batch.blank, -tl.sum(shares, 1, keep_dims=True) * scale, counts, sem="relaxed")
