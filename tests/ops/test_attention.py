"""Attention as users call it. The ops themselves are checked by the accuracy suite."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import flag_gems
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.attention import reference
from flag_gems.ops.attention.reference import Rules, attend
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.devices.capabilities import ROCM_STOCK

pytestmark = pytest.mark.attention

FUSED = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@pytest.fixture
def t(device):
    torch.manual_seed(0)
    return Tensors(device, torch.bfloat16)


def assert_near(ours, exact, share=1.5e-2):
    for a, b in zip(ours, exact, strict=True):
        assert a.shape == b.shape
        assert (a.double() - b.double()).norm() <= share * b.double().norm()


def with_gradients(function, grad, *operands):
    leaves = [each.detach().requires_grad_() for each in operands]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))


def exactly(function, grad, *operands):
    with sdpa_kernel(SDPBackend.MATH):
        return with_gradients(function, grad, *(each.double() for each in operands))


def check_halves(t, ours, heads, causal, mask=None):
    """`ours` names the halves that run in Triton. The library is switched between them."""
    queries, keys = (100, 100) if causal else (72, 136)
    q, k, v = (t(2, n, h, 64).transpose(1, 2).requires_grad_() for n, h in ((queries, 2), (keys, heads), (keys, heads)))
    grad = t(*q.shape)

    def run(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=heads != 2)

    def half(name):
        return flag_gems.use_gems(policy="triton") if name in ours else contextlib.nullcontext()

    with half("forward"):
        out = run(q, k, v)
    with half("backward"):
        grads = torch.autograd.grad(out, (q, k, v), grad)
    ran = [key for key, counts in flag_gems.stats().items() if "attention" in key and counts.triton]
    assert len(ran) == len(ours)
    assert_near((out, *grads), exactly(run, grad, q, k, v))


HALVES = pytest.mark.parametrize("ours", [("forward",), ("backward",), ("forward", "backward")], ids="+".join)


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("backend", FUSED)
def test_either_half_may_be_stock(t, backend, ours):
    with sdpa_kernel(FUSED[backend]):
        check_halves(t, ours, 2 if backend == "efficient" else 1, causal=True)
        if backend != "flash":
            mask = t.of(torch.bool)(2, 1, 72, 136)
            mask[:, :, 5] = backend == "cudnn"  # for which PyTorch turns False into a finite number
            flag_gems.reset_stats()
            check_halves(t, ours, 2, causal=False, mask=mask)


@pytest.mark.interpreter
@HALVES
def test_either_half_may_be_stock_on_the_cpu(t, ours):
    check_halves(t, ours, 1, causal=True)


def check_dropout(operands, ours, **options):
    """Compares a seeded run, and the generator's next numbers, with stock's. Returns how many halves were ours."""
    (grad, *leaves), results = operands, []
    for halves in ((), ours):
        torch.manual_seed(2**40 + 1)
        torch.rand(5, device=grad.device)
        flag_gems.reset_stats()
        with flag_gems.use_gems(policy="triton") if "forward" in halves else contextlib.nullcontext():
            out = F.scaled_dot_product_attention(*(each.requires_grad_() for each in leaves), **options)
        with flag_gems.use_gems(policy="triton") if "backward" in halves else contextlib.nullcontext():
            results.append((out, *torch.autograd.grad(out, leaves, grad), torch.rand(5, device=grad.device)))
    assert_near(results[1], results[0], share=2e-3 if grad.dtype is torch.float16 else 1e-2)
    return sum(counts.triton for key, counts in flag_gems.stats().items() if "attention" in key)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_dropout_stays_with_stock(t, backend):
    with sdpa_kernel(FUSED[backend]):
        assert check_dropout([t(1, 2, 64, 64) for _ in range(4)], ("forward", "backward"), dropout_p=0.5) == 0


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(
    "queries, keys, size, kind",
    [
        (19, 23, 64, ""),
        (201, 333, 64, "mask"),
        (777, 777, 64, "causal"),
        (384, 384, 128, "mask"),
        (300, 200, 80, ""),
        (300, 300, 256, "mask"),
    ],
)
def test_dropout_draws_cudnns_mask(t, ours, queries, keys, size, kind):
    operands = [t(5, 6, queries, size), t(5, 6, queries, size), t(5, 3, keys, size), t(5, 3, keys, size)]
    mask = torch.arange(keys, device=t.device) <= t.indices(keys, 5, 1, queries, 1) if kind == "mask" else None
    with sdpa_kernel(FUSED["cudnn"]):
        ran = check_dropout(operands, ours, attn_mask=mask, dropout_p=0.1, is_causal=kind == "causal", enable_gqa=True)
    is_known = torch.cuda.get_device_capability() == (9, 0) and torch.backends.cudnn.version() == 91900
    assert ran == len(ours) or not is_known


@pytest.mark.gpu
def test_gives_the_same_bits_every_time(t):
    operands = [t(2, 8, 1000, 64) for _ in range(4)]
    with flag_gems.use_gems(policy="triton"):
        runs = [with_gradients(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *operands) for _ in "ab"]
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize(
    "shapes, options",
    [
        ([(2, 4, 20, 16), (2, 2, 30, 16), (2, 2, 30, 8)], dict(enable_gqa=True, is_causal=True)),
        ([(20, 16), (30, 16), (30, 16)], {}),
        ([(3, 9, 16), (2, 3, 9, 16), (2, 1, 9, 16)], dict(scale=0.1)),
        ([(1, 6, 5, 16), (1, 2, 7, 16), (1, 3, 7, 16)], dict(enable_gqa=True)),
        ([(2, 2, 2, 5, 16), (2, 2, 2, 7, 16), (2, 2, 2, 7, 16), (2, 1, 5, 7)], {}),
    ],
)
def test_own_function_matches_pytorch(t, shapes, options):
    operands = [t(*shape) for shape in shapes]
    grad = t(*F.scaled_dot_product_attention(*operands, **options).shape)
    ours = with_gradients(lambda *x: flag_gems.scaled_dot_product_attention(*x, **options), grad, *operands)
    assert flag_gems.stats()["flag_gems::_attention_backward"].triton == 1
    assert_near(ours, exactly(lambda *x: F.scaled_dot_product_attention(*x, **options), grad, *operands))


def test_own_function_follows_autocast(t, device):
    q = t(1, 1, 20, 16).float()
    with torch.autocast(device, torch.bfloat16):
        assert flag_gems.scaled_dot_product_attention(q, q, q).dtype is torch.bfloat16


def test_own_function_can_be_traced(t):
    operands = [t(1, 2, 20, 16) for _ in range(4)]
    function = flag_gems.scaled_dot_product_attention
    traced = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_near(with_gradients(traced, *operands), with_gradients(function, *operands), share=0)


def test_dropout_uses_one_mask_in_both_directions(t, device):
    q, k, v, grad = t(1, 2, 90, 64), t(1, 1, 64, 64), t(1, 1, 64, 64), t(1, 2, 90, 64)
    identity = torch.eye(64, dtype=t.dtype, device=device)[None, None]

    def dropped(q, k, v, seed=3):
        if seed:
            torch.manual_seed(seed)
        return flag_gems.scaled_dot_product_attention(q, k, v, dropout_p=0.25, enable_gqa=True)

    kept = dropped(q, k, identity) != 0
    assert abs(kept.float().mean() - 0.75) < 0.02
    for other in (dropped(q, k, identity, seed=0) != 0, kept.flip(1), kept.roll(1, 2), kept.roll(1, 3)):
        assert abs((kept & other).float().mean() - 0.75**2) < 0.03
    expected = exactly(lambda q, k, v: ((q @ k.mT / 8).softmax(3) * kept / 0.75) @ v, grad, q, k, v)
    assert_near(with_gradients(dropped, grad, q, k, v), expected)


def test_flash_attention_forward(t):
    q, k, v = t(2, 30, 4, 24), t(2, 50, 2, 24), t(2, 50, 2, 24)
    out, lse, *_ = flag_gems.flash_attention_forward(q, k, v, None, None, 30, 50, 0.0, True, False, window_size_left=9)
    expected = attend(
        *(each.transpose(1, 2) for each in (q, k, v)), Rules(window_left=9, window_right=0, bottom_right=True)
    )
    assert_near((out.transpose(1, 2), lse), expected)


@pytest.fixture
def ragged(t, device):
    starts = torch.tensor([0, 5, 12], dtype=torch.int32, device=device)
    return t(12, 2, 16), t(12, 1, 16), t(12, 1, 16), 7, starts, 7, starts


def test_varlen_fills_out(t, ragged):
    given = t(12, 2, 32)[..., ::2]
    out, lse = flag_gems.flash_attn_varlen_func(*ragged, causal=True, out=given, return_softmax_lse=True)
    expected = attend(*(each[None, 5:].transpose(1, 2) for each in ragged[:3]), Rules(window_right=0))
    assert out is given
    assert_near((out[None, 5:].transpose(1, 2), lse[None, :, 5:]), expected)


@pytest.mark.parametrize("name", ["q_v", "k_descale", "num_splits", "fa_version", "cp_rank"])
def test_varlen_raises_for_what_it_lacks(ragged, name):
    with pytest.raises(NotImplementedError, match=name):
        flag_gems.flash_attn_varlen_func(*ragged, **{name: 3})


def test_varlen_rejects_bad_arguments(ragged):
    with pytest.raises(RuntimeError, match="seqused_k"):
        flag_gems.flash_attn_varlen_func(*ragged, seqused_k=ragged[4][1:])
    with pytest.raises(RuntimeError, match="int32"):
        flag_gems.flash_attn_varlen_func(*ragged[:6], ragged[6].long())


@pytest.mark.interpreter
def test_varlen_checks_lengths_and_pages(t, ragged):
    with pytest.raises(RuntimeError, match="out of range"):
        flag_gems.flash_attn_varlen_func(*ragged[:6], ragged[6] + 1)
    cache, table = t(2, 16, 1, 16), torch.tensor([[0], [2]], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="block table"):
        flag_gems.flash_attn_varlen_func(ragged[0], cache, cache, *ragged[3:6], None, ragged[4][1:], block_table=table)


@pytest.mark.gpu
def test_each_graph_replay_draws_a_new_dropout_mask(device):
    q = torch.randn(1, 2, 40, 32, device=device, dtype=torch.bfloat16)
    flag_gems.scaled_dot_product_attention(q, q, q, dropout_p=0.25)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flag_gems.scaled_dot_product_attention(q, q, q, dropout_p=0.25)
    first, second = (graph.replay() or out.clone() for _ in range(2))
    assert first.isfinite().all() and not torch.equal(first, second)


@pytest.mark.interpreter
def test_results_have_rocms_layouts_there(t, monkeypatch):
    monkeypatch.setattr(get_backend_state().driver, "stock", ROCM_STOCK)
    q = t(1, 1, 21, 8)
    with flag_gems.use_gems(policy="triton"):
        lse = torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True)[1]
        seeds = torch.ops.aten._scaled_dot_product_flash_attention(q, q, q)[6:8]
    assert_near([lse], attend(q, q, q, Rules())[1:], share=1e-5)
    assert [(each.shape, each.dtype) for each in seeds] == [((), torch.int64)] * 2


# --- large finite masks ---


def left_padding_mask(t, tokens, padding, value):
    """Causal. In batch entry 0 it masks every key of the first `padding` queries."""
    keep = torch.ones(2, 1, tokens, tokens, dtype=torch.bool, device=t.device).tril()
    keep[0, :, :, :padding] = False
    return t(*keep.shape).zero_().masked_fill(~keep, torch.finfo(t.dtype).min if value == "min" else value)


def by_math(grad, *operands):
    """In the precision of our scores, which decides how much of Q K^T a large mask rounds away."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    with sdpa_kernel(SDPBackend.MATH):
        return with_gradients(F.scaled_dot_product_attention, grad, *(each.to(wide) for each in operands))


@pytest.mark.parametrize(
    "dtype, value, share",
    [
        (torch.bfloat16, "min", 1e-2),
        (torch.bfloat16, -1e9, 1e-2),
        (torch.float16, "min", 2e-3),
        (torch.float32, "min", 1e-5),
        (torch.float32, -3e7, 1e-4),
        pytest.param(torch.float64, "min", 1e-12, marks=pytest.mark.interpreter),
    ],
    ids=str,
)
def test_gradients_of_rows_under_a_large_finite_mask(t, dtype, value, share):
    t = t.of(dtype)
    operands = [t(2, 1, 72, 16) for _ in range(4)] + [left_padding_mask(t, 72, 24, value)]
    assert_near(with_gradients(flag_gems.scaled_dot_product_attention, *operands), by_math(*operands), share)


@pytest.mark.parametrize("value", ["min", -1e9])
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("flash", marks=pytest.mark.interpreter),
        *(pytest.param(each, marks=pytest.mark.gpu) for each in ("efficient", "cudnn")),
    ],
)
@HALVES
def test_either_half_may_be_stock_under_a_large_finite_mask(t, backend, value, ours):
    """No logsumexp lets stock's backward spread a padding row's weight evenly, so there it must get none."""
    grad, *operands = (t(2, 1, 96, 64) for _ in range(4))
    mask, leaves = left_padding_mask(t, 96, 24, value), [each.requires_grad_() for each in operands]
    with sdpa_kernel(FUSED[backend]):
        with flag_gems.use_gems(policy="triton") if "forward" in ours else contextlib.nullcontext():
            out = F.scaled_dot_product_attention(*leaves, mask)
        with flag_gems.use_gems(policy="triton") if "backward" in ours else contextlib.nullcontext():
            grads = torch.autograd.grad(out, leaves, grad)
    if "backward" not in ours or not out[0, :, :24].any():  # stock's forward on a GPU may give such rows zeros
        grad[0, :, :24] = 0
    assert_near(grads, by_math(grad, *operands, mask)[1:4])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [200, 203, 256])
def test_left_padding_gets_the_math_backends_gradients_under_the_default_policy(t, tokens):
    operands = [t(2, 2, tokens, 64) for _ in range(4)] + [left_padding_mask(t, tokens, 66, "min")]

    def run(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, operands[4])

    with flag_gems.use_gems():
        ours = with_gradients(run, *operands[:4])
    if any(counts.triton for key, counts in flag_gems.stats().items() if "attention" in key):
        assert_near(ours, by_math(*operands)[:4])
    else:  # a GPU on which attention is not measured
        assert_near(ours, with_gradients(run, *operands[:4]))


# --- memory that no query sees ---


def poisoned(x, hidden):
    """`x` with NaN and inf wherever `hidden`, which broadcasts to it."""
    junk = torch.tensor([math.nan, math.inf], dtype=x.dtype, device=x.device).repeat(x.shape[-1] // 2)
    return torch.where(hidden, junk, x)


def by_reference(q, k, v, max_q, cu_q, max_k, *, seqused_k, block_table, window_size):
    out = torch.empty_like(q)
    reference.varlen_attention(
        q, k, v, out, cu_q, None, seqused_k, block_table, max_q, max_k, None, *window_size, 0.0, None, None
    )
    return out


@pytest.mark.parametrize("function", [flag_gems.flash_attn_varlen_func, by_reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("queries, keys, left", [(1, 32, 15), (1, 45, 7), (40, 120, 21), (2, 900, 600)])
@pytest.mark.parametrize("freed", [0, -1])
def test_pages_outside_the_window_do_not_matter(t, device, function, queries, keys, left, freed):
    pages, first = keys // 16 + 2, keys - queries - left
    q, (k, v) = t(queries, 2, 16), t(2, pages * 16, 1, 16)
    rules = Rules(window_left=left, window_right=0, bottom_right=True)
    expected = attend(*(each.transpose(0, 1)[None] for each in (q, k[:keys], v[:keys])), rules)[0][0].transpose(0, 1)
    position = torch.arange(pages * 16, device=device)[:, None, None]
    hidden = (position < first) | (position >= keys)
    k, v = (poisoned(each, hidden).view(pages, 16, 1, 16) for each in (k, v))
    table = torch.arange(pages, device=device).masked_fill(hidden.view(pages, 16).all(1), freed).int()[None]
    cu_q, used = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([0, queries], [keys]))
    out = function(q, k, v, queries, cu_q, keys, seqused_k=used, block_table=table, window_size=(left, 0))
    assert_near([out], [expected])


@pytest.mark.parametrize("queries, used", [(1, None), (70, None), (3, 100)])
def test_keys_outside_the_window_and_the_length_do_not_matter(t, device, queries, used):
    q, (k, v), keys = t(1, queries, 1, 16), t(2, 1, 130, 1, 16), used or 130
    position = torch.arange(130, device=device)[:, None, None]
    hidden = (position < keys - queries - 9) | (position >= keys)
    options = dict(window_size_left=9, seqused_k=used and torch.tensor([used], dtype=torch.int32, device=device))
    operands = q, poisoned(k, hidden), poisoned(v, hidden)
    out, lse, *_ = flag_gems.flash_attention_forward(*operands, None, None, 0, 0, 0.0, True, False, **options)
    rules = Rules(window_left=9, window_right=0, bottom_right=True)
    expected = attend(*(each.transpose(1, 2) for each in (q, k[:, :keys], v[:, :keys])), rules)
    assert_near((out.transpose(1, 2), lse), expected)


@pytest.mark.parametrize("queries", [3, 70, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("hidden_by", ["causal", "mask"])
def test_masked_keys_change_neither_output_nor_gradients(t, device, queries, hidden_by):
    keys = queries + 70
    grad, q, k, v = t(1, 2, queries, 64), t(1, 2, queries, 64), t(1, 1, keys, 64), t(1, 1, keys, 64)
    position = torch.arange(keys, device=device)
    hidden = position >= queries if hidden_by == "causal" else position % 5 == 1
    options = dict(is_causal=True) if hidden_by == "causal" else dict(attn_mask=~hidden[None])
    operands = q, poisoned(k, hidden[:, None]), poisoned(v, hidden[:, None])
    ours = with_gradients(
        lambda *x: flag_gems.scaled_dot_product_attention(*x, enable_gqa=True, **options), grad, *operands
    )
    assert_near(ours, exactly(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True, **options), grad, q, k, v))


def test_a_visible_nan_still_shows(t, device):
    q, k, v = t(3, 1, 1, 20, 16)
    v[0, 0, 4, 7] = math.nan
    out = flag_gems.scaled_dot_product_attention(q, k, v, torch.arange(20, device=device)[None] < 10)
    assert out.isnan().sum() == out[..., 7].isnan().sum() == 20


# --- the references ---


def test_the_reference_serves_a_head_size_without_a_kernel(t):
    q, k, v = t(3, 1, 9, 2, 320)
    out = flag_gems.flash_attention_forward(q, k, v, None, None, 9, 9, 0.0, True, False)[0]
    expected = F.scaled_dot_product_attention(*(each.transpose(1, 2).float() for each in (q, k, v)), is_causal=True)
    assert_near([out.transpose(1, 2)], [expected])
    assert "a head size above 256" in str(flag_gems.stats()["flag_gems::_attention"])
    with pytest.raises(RuntimeError, match="seqused_k"):
        flag_gems.flash_attention_forward(q, k, v, None, None, 9, 9, 0.0, True, False, seqused_k=q)


def test_the_reference_drops_what_the_kernel_drops(t):
    grad, q, k, v = t(4, 2, 2, 20, 16)
    saved = torch.ops.flag_gems._attention(q, k, v, None, 0.3, None, None, None)
    arguments = grad, q, k, v, None, *saved, 0.3, None, False, False, None, None, False, 0.0, *[None] * 7
    assert_near(torch.ops.flag_gems._attention_backward(*arguments)[:3], reference.attention_backward(*arguments)[:3])


def test_second_derivative(t):
    def penalty_gradients(function, *operands):
        leaves = [each.detach().requires_grad_() for each in operands]
        out = function(*leaves, enable_gqa=True)
        first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    t = t.of(torch.float32)
    operands = t(1, 2, 9, 16), t(1, 1, 12, 16), t(1, 1, 12, 16), t(9, 12)
    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty_gradients(F.scaled_dot_product_attention, *operands)
    assert_near(penalty_gradients(flag_gems.scaled_dot_product_attention, *operands), expected, share=1e-4)
