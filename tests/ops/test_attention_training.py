"""Gradients of attention over packed, padded and masked sequences, against autograd through a float64 softmax."""

import itertools
import math

import pytest
import torch

import flag_gems
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.attention import reference
from flag_gems.ops.attention.autograd import attend
from flag_gems.ops.attention.own_ops import ATTENTION
from flag_gems.runtime.configs.store import Store, Winner, call_class
from flag_gems.tuner import workload

pytestmark = pytest.mark.attention


@pytest.fixture
def t(device):
    torch.manual_seed(0)
    return Tensors(device, torch.bfloat16)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def integers(t, values):
    return torch.tensor(list(values), dtype=torch.int32, device=t.device)


def starts(t, lengths, first=0):
    return integers(t, itertools.accumulate(lengths, initial=first))


def by_softmax(q, k, v, keep, sinks=None, bias=0.0, softcap=0.0):
    """(out, lse) for (..., heads, tokens, size) operands, where `keep` is the boolean mask."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    s = q @ k.mT / math.sqrt(q.shape[-1])
    s = ((softcap * torch.tanh(s / softcap) if softcap else s) + bias).masked_fill(~keep, -math.inf)
    sink = s.new_full((1,), -1e30) if sinks is None else sinks
    s = torch.cat([s, sink[:, None, None].expand(*s.shape[:-1], 1)], -1)
    return s.softmax(-1)[..., :-1] @ v, s.logsumexp(-1)


def check(ours, exact, operands, share=1.2e-2):
    """Compares two functions of `operands` that return a tuple of tensors, and their gradients."""
    results, grads = [], None
    for function, given in ((ours, operands), (exact, [each.double() for each in operands])):
        leaves = [each.detach().requires_grad_() for each in given]
        outs = function(*leaves)
        grads = grads or [torch.randn_like(each) for each in outs]
        results.append([*outs, *torch.autograd.grad(outs, leaves, [g.to(x.dtype) for g, x in zip(grads, outs)])])
    for position, (a, b) in enumerate(zip(*results, strict=True)):
        assert a.shape == b.shape and (a.double() - b).norm() <= share * b.norm(), position
    assert not any(counts.stock for key, counts in flag_gems.stats().items() if "attention" in key)


def packed_layout(cu_q, cu_k, tokens, keys, window):
    """(the mask, the distance of each key from the diagonal) of sequences laid end to end."""
    keep = torch.zeros(tokens, keys, dtype=torch.bool, device=cu_q.device)
    distance = keep.double()
    for (q0, q1), (k0, k1) in zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist())):
        ahead = (torch.arange(k0, k1) - k1 - (torch.arange(q0, q1) - q1)[:, None]).to(keep.device)
        left, right = (side if side >= 0 else math.inf for side in window)
        keep[q0:q1, k0:k1], distance[q0:q1, k0:k1] = (ahead >= -left) & (ahead <= right), ahead.abs()
    return keep, distance


SHORT = [70, 0, 9, 131], [70, 5, 0, 140]
LONG = [700, 0, 1, 129, 1300, 64, 256, 9] * 2, [700, 5, 0, 129, 1400, 30, 256, 300] * 2


@pytest.mark.parametrize(
    "lengths, sizes, window, extras",
    [
        (SHORT, (16, 16), (-1, 0), ""),
        (SHORT, (24, 16), (30, 5), "sinks softcap alibi"),
        (SHORT, (72, 40), (-1, 0), ""),
        on_gpu(LONG, (64, 64), (-1, 0), ""),
        on_gpu(LONG, (64, 64), (-1, -1), ""),
        on_gpu(LONG, (128, 128), (-1, 0), ""),
        on_gpu(LONG, (64, 64), (127, 0), "sinks"),
        on_gpu(LONG, (128, 128), (200, 30), "softcap alibi"),
        on_gpu(LONG, (80, 80), (-1, 0), ""),
        on_gpu(LONG, (192, 128), (-1, 0), ""),
    ],
)
def test_packed_sequences(t, lengths, sizes, window, extras):
    cu_q, cu_k = starts(t, lengths[0]), starts(t, lengths[1])
    tokens, keys, heads = sum(lengths[0]), sum(lengths[1]), 2 if t.on_cpu else 6
    operands = [t(tokens, heads, sizes[0]), t(keys, heads // 2, sizes[0]), t(keys, heads // 2, sizes[1])]
    keep, distance = packed_layout(cu_q, cu_k, tokens, keys, window)
    slopes = t.of(torch.float32)(heads).abs() / 16 if "alibi" in extras else None
    softcap, returned = 2.0 * ("softcap" in extras), 1 + ("sinks" in extras)

    def ours(q, k, v, sinks=None):
        options = dict(window_size=window, softcap=softcap, alibi_slopes=slopes, s_aux=sinks, return_softmax_lse=True)
        return flag_gems.flash_attn_varlen_func(q, k, v, tokens, cu_q, keys, cu_k, **options)[:returned]

    def exact(q, k, v, sinks=None):
        bias = 0.0 if slopes is None else -slopes[:, None, None] * distance
        out, lse = by_softmax(*(x.transpose(0, 1) for x in (q, k, v)), keep, sinks, bias, softcap)
        return (out.transpose(0, 1), lse)[:returned]

    check(ours, exact, operands + [t(heads)] * ("sinks" in extras))


@pytest.mark.parametrize("size", [16, on_gpu(64)])
def test_a_packed_sequence_reads_nothing_of_its_neighbours(t, size):
    cu, (grad, *operands) = starts(t, [70, 30, 50], first=3), t(4, 160, 2 if t.on_cpu else 8, size)
    results = []
    for _ in range(2):
        leaves = [each.detach().requires_grad_() for each in operands]
        out = flag_gems.flash_attn_varlen_func(*leaves, 70, cu, 70, cu, causal=True)
        results.append(torch.stack([out, *torch.autograd.grad(out, leaves, grad)]))
        for each in (grad, *operands):
            each[:3] = each[73:103] = each[153:] = math.nan
    clean, poisoned = results
    assert torch.equal(clean[:, :73], poisoned[:, :73]) and torch.equal(clean[:, 103:], poisoned[:, 103:])
    assert not clean[:, :3].any() and not clean[:, 153:].any()


def test_split_kv_leaves_the_rows_outside_of_every_sequence(t):
    q, (k, v), out = t(5, 2, 16), t(2, 1300, 1, 16), t(5, 2, 16)
    before = out.clone()
    flag_gems.flash_attn_varlen_func(q, k, v, 2, starts(t, [2], first=1), 1300, starts(t, [1300]), out=out)
    assert torch.equal(out[[0, 3, 4]], before[[0, 3, 4]]) and not torch.equal(out[1:3], before[1:3])


@pytest.mark.parametrize(
    "tokens, sizes, window",
    [
        (100, (16, 16), (40, 0)),
        *(on_gpu(1100, sizes, (None, 0)) for sizes in [(64, 64), (96, 96), (128, 128), (192, 192), (256, 256)]),
        on_gpu(600, (64, 64), (None, None)),
    ],
)
def test_padded_batches(t, tokens, sizes, window):
    first, end = integers(t, [0, tokens * 2 // 3, 5, 9]), integers(t, [tokens // 3, tokens, tokens - 1, 9])
    heads, position = 1 if t.on_cpu else 8, torch.arange(tokens, device=t.device)
    ahead = position - position[:, None]
    keep = (position >= first[:, None, None, None]) & (position < end[:, None, None, None])
    keep = keep & (ahead >= -(window[0] or tokens)) & (ahead <= (tokens if window[1] is None else window[1]))
    operands = [t(4, tokens, heads, size).transpose(1, 2) for size in (sizes[0], *sizes)]
    options = dict(window=window, leftpad_k=first, seqused_k=end)
    check(lambda *x: attend(*x, **options)[:1], lambda *x: by_softmax(*x, keep)[:1], operands)


def test_flash_attention_forward_trains_with_used_lengths(t):
    used, position = integers(t, [50, 21]), torch.arange(70, device=t.device)
    hidden = (position >= used[:, None])[:, :, None, None]
    keep = position <= position[:20, None] + used[:, None, None, None] - 20

    def ours(q, k, v):
        k, v = (x.masked_fill(hidden, math.nan) for x in (k, v))
        return flag_gems.flash_attention_forward(q, k, v, None, None, 0, 0, 0.0, True, False, seqused_k=used)[:1]

    def exact(*operands):
        return [by_softmax(*(x.transpose(1, 2) for x in operands), keep)[0].transpose(1, 2)]

    check(ours, exact, [t(2, 20, 1, 16), *t(2, 2, 70, 1, 16)])


@pytest.mark.parametrize("lengths, size", [([20, 45], 16), on_gpu([300, 1, 450], 64)])
def test_dropout_in_packed_sequences(t, lengths, size):
    cu, operands, states = starts(t, lengths), t(3, sum(lengths), 2, size), []
    keep = packed_layout(cu, cu, sum(lengths), sum(lengths), (-1, 0))[0]

    def ours(q, k, v):
        out, _, *state, _ = flag_gems.flash_attention_forward(q, k, v, cu, cu, 0, 0, 0.25, True, False)
        states.append(torch.stack(state))
        return [out]

    def exact(*operands):
        q, k, v = (x.transpose(0, 1) for x in operands)
        factors = q.new_zeros(2, *keep.shape)
        for i, (a, b) in enumerate(itertools.pairwise(cu.tolist())):
            factors[:, a:b, a:b] = reference._dropout_factors(states[0], 0.25, q[None, :, a:b], b - a, i)[0]
        p = by_softmax(q, k, torch.eye(len(keep)).to(q)[None], keep)[0]
        return [(p * factors @ v).transpose(0, 1)]

    check(ours, exact, list(operands))


def make_mask(kind, tokens, device):
    position = torch.arange(tokens, device=device)
    causal, ends = (
        position <= position[:, None],
        torch.tensor([tokens // 3, tokens], device=device)[:, None, None, None],
    )
    return {
        "padding": (position < ends).expand(2, 1, tokens, tokens).clone(),
        "padding vector": position < ends,
        "packed": causal & (position // 50 == position[:, None] // 50),
        "hole": causal & ((position != 70) | (position[:, None] < 80)),
    }[kind]


@pytest.mark.parametrize("tokens", [135, on_gpu(1100)])
@pytest.mark.parametrize(
    "kind, hidden", [("padding", -65504.0), ("padding vector", False), ("packed", -math.inf), ("hole", -1e9)]
)
def test_mask_tensors(t, tokens, kind, hidden):
    keep = make_mask(kind, tokens, t.device)
    mask = keep if hidden is False else t(*keep.shape).zero_().masked_fill(~keep, hidden)
    operands = list(t(3, 2, 1, tokens, 16 if t.on_cpu else 64))
    check(lambda *x: [flag_gems.scaled_dot_product_attention(*x, mask)], lambda *x: by_softmax(*x, keep)[:1], operands)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256)])
def test_additive_masks_of_every_layout(t, sizes):
    """With more work items than SMs, so that a program meets tiles that it skips, reads, and takes as zeros."""
    operands = [t(2, 24, 776, sizes[0]), t(2, 6, 776, sizes[0]), t(2, 6, 776, sizes[1]), t(24)]
    keeps = [make_mask(kind, 776, t.device) for kind in ("padding", "padding vector", "packed", "hole")]
    masks = [t(*keep.shape).zero_().masked_fill(~keep, -math.inf) for keep in keeps]
    masks += [masks[0].flip(3), masks[0].mT, t(2, 1, 776, 776), t(24, 776, 776), t(24, 1, 776)]
    everything = torch.ones(776, 776, dtype=torch.bool, device=t.device)
    for mask, (right, keep) in itertools.product(masks, [(None, everything), (0, everything.tril())]):
        check(
            lambda q, k, v, sinks: attend(q, k, v, mask, window=(None, right), sinks=sinks)[:1],  # noqa: B023
            lambda q, k, v, sinks: by_softmax(q, k, v, keep, sinks, mask)[:1],  # noqa: B023
            operands,
        )


def test_blocks_that_a_mask_hides_are_not_read(t):
    q, k, v = t(3, 1, 1, 200, 16)
    mask = t(1, 200).zero_()
    mask[:, 64:], v[:, :, 64:] = torch.finfo(t.dtype).min, math.nan
    assert flag_gems.scaled_dot_product_attention(q, k, v, mask).isfinite().all()


def test_a_causal_row_may_hold_only_large_finite_numbers(t):
    q, k, v = t(3, 1, 1, 100, 16)
    mask = t(1, 100).zero_()
    mask[:, :70] = torch.finfo(t.dtype).min
    out = flag_gems.scaled_dot_product_attention(q, k, v, mask, is_causal=True)
    assert torch.allclose(out[0, 0, 9].float(), v[0, 0, :10].float().mean(0), atol=1e-2)


@pytest.mark.parametrize("window", [(-1, 0), (20, 3)])
def test_pytorchs_varlen_attn(t, window):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    lengths = [40, 1, 70] if t.on_cpu else [400, 1, 700]
    cu, tokens = starts(t, lengths), sum(lengths)
    keep = packed_layout(cu, cu, tokens, tokens, window)[0]

    def exact(*operands):
        return [by_softmax(*(x.transpose(0, 1) for x in operands), keep)[0].transpose(0, 1)]

    def ours(*operands):
        return [varlen.varlen_attn(*operands, cu, cu, max(lengths), max(lengths), window_size=window)]

    with flag_gems.use_gems(include=["aten_flash_attention_forward", "aten_flash_attention_backward"], policy="triton"):
        check(ours, exact, list(t(3, tokens, 2, 64)))
    assert flag_gems.stats()["_flash_attention_backward"].triton == 1


def test_sinks_and_softcap_have_a_second_derivative(t):
    t, cu = t.of(torch.float32), starts(t, [4, 7])
    keep = packed_layout(cu, cu, 11, 11, (-1, 0))[0]

    def first_derivative(function):
        return lambda *x: torch.autograd.grad(function(*x).square().sum(), x, create_graph=True)

    def ours(q, k, v, sinks):
        return flag_gems.flash_attn_varlen_func(q, k, v, 7, cu, 7, cu, causal=True, softcap=2.0, s_aux=sinks)

    def exact(q, k, v, sinks):
        return by_softmax(*(x.transpose(0, 1) for x in (q, k, v)), keep, sinks, softcap=2.0)[0]

    operands = [each.requires_grad_() for each in (*t(3, 11, 2, 16), t(2))]
    penalties = (sum(g.square().sum() for g in first_derivative(f)(*operands)) for f in (ours, exact))
    for a, b in zip(*(torch.autograd.grad(each, operands) for each in penalties)):
        assert (a - b).norm() <= 1e-3 * b.norm()


def test_a_paged_cache_has_no_gradient(t):
    q, cache = t(2, 1, 16).requires_grad_(), t(1, 16, 1, 16)
    paged = dict(seqused_k=integers(t, [9]), block_table=integers(t, [[0]]))
    with pytest.raises(NotImplementedError, match="block_table"):
        flag_gems.flash_attn_varlen_func(q, cache, cache, 2, starts(t, [2]), 9, **paged)


@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_decoding_skips_the_unused_ends_of_a_cache(t, hidden):
    q, (k, v), position = t(2, 2, 1, 16), t(2, 2, 1, 1500, 16), torch.arange(1500, device=t.device)
    keep = ((position >= 300) & (position < integers(t, [700, 0])[:, None]))[:, None, None]
    mask = keep if hidden is False else t(*keep.shape).zero_().masked_fill(~keep, hidden)
    unused = (position < 128) | (position >= 700)
    out = attend(q, k, v.masked_fill(unused[:, None], math.nan), mask, may_split=False)[0]
    assert torch.allclose(out.float(), by_softmax(q.float(), k.float(), v.float(), keep)[0], atol=1e-2)


def test_stored_calls_without_the_newer_arguments_still_open(t, tmp_path):
    q = t(1, 2, 3, 16)
    older = q, q, q, None, 0.0, None, None, None, False, 0.0, None, None, True
    workload.save([workload.RecordedCall(ATTENTION, workload.encode(older, q.device.type), {})], tmp_path / "calls")
    (call,) = workload.load(tmp_path / "calls")
    arguments = call.for_planner(q.device.type).arguments
    winner = Winner(ATTENTION, call_class(arguments[: len(older)]), {}, {"attention_packed": {"BLOCK_N": 32}})
    Store(tmp_path).add([winner])
    assert len(arguments) > len(older) and Store(tmp_path).find(ATTENTION, arguments, {}).configs == winner.configs
