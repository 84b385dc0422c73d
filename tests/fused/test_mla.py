"""Latent and sparse attention under FlashMLA's and DeepGEMM's conventions, against float64 formulas."""

import math

import pytest
import torch

import flag_gems
from flag_gems.harness.tensors import Tensors

FP8 = torch.float8_e4m3fn


@pytest.fixture
def t(device):
    torch.manual_seed(0)
    with flag_gems.use_gems(include=["relu"], policy="strict"):
        yield Tensors(device, torch.bfloat16)


def integers(t, *values):
    return torch.tensor(values, dtype=torch.int32, device=t.device)


def attend(q, keys, latent, scale, sinks=None):
    """One query's heads, and the keys that it sees."""
    logits = q.double() @ keys.double().T * scale
    lse = logits.logsumexp(1)
    total = lse if sinks is None else lse.logaddexp(sinks.double())
    return (logits - total[:, None]).exp() @ keys[:, :latent].double(), lse if len(keys) else lse.fill_(math.inf)


def assert_near(ours, exact, tolerance=4e-3):
    finite = exact.isfinite()
    assert torch.equal(ours.double()[~finite], exact[~finite])
    assert (ours.double() - exact)[finite].norm() <= tolerance * exact[finite].norm()


def paged(t, lengths, page, size):
    """Shuffled pages with NaN wherever no token lies, their table, and each sequence's tokens."""
    each = -(-max(lengths) // page) + 1
    counts = [-(-length // page) for length in lengths]
    order = torch.randperm(sum(counts) + 1, device=t.device)
    cache, table = t(len(order), page, 1, size).fill_(math.nan), order.new_full((len(lengths), each), 2**30).int()
    sequences = [t(length, size) for length in lengths]
    for row, pages, tokens in zip(table, order[1:].split(counts), sequences):
        row[: len(pages)] = pages
        place = torch.arange(len(tokens), device=t.device)
        cache[pages[place // page], place % page, 0] = tokens
    return cache, table, sequences


def check_decoding(t, lengths, queries, heads, page, latent, rope):
    cache, table, sequences = paged(t, lengths, page, latent + rope)
    q = t(len(lengths), queries, heads, latent + rope)
    arguments = q, cache, table, integers(t, *lengths), latent, *flag_gems.get_mla_metadata(), 0.1, True
    out, lse = flag_gems.flash_mla_with_kvcache(*arguments)
    rows = [
        attend(q[b, s], tokens[: max(0, len(tokens) - (queries - 1 - s))], latent, 0.1)
        for b, tokens in enumerate(sequences)
        for s in range(queries)
    ]
    exact, exact_lse = (torch.stack(each).unflatten(0, q.shape[:2]) for each in zip(*rows))
    errors = (out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3)).clamp(min=1e-30)
    assert errors.max() <= 4e-3 + (heads * latent < 256) * 2e-3  # a short row's rounding errors do not average out
    torch.testing.assert_close(lse.transpose(1, 2).double(), exact_lse, atol=1e-5, rtol=1e-6)
    return arguments, (out, lse)


def test_decoding_reads_only_each_sequences_tokens(t):
    (q, cache, table, lengths, *_), _ = check_decoding(t, [150, 0, 1, 33], 2, 3, 8, 16, 8)
    out = flag_gems.flash_mla(q, table, cache, 256, 8, 4, 2, lengths, 3, 1, 24, 16, True)
    assert torch.equal(out, flag_gems.flash_mla_with_kvcache(q, cache, table, lengths, 16, causal=True)[0])


def test_more_sequences_than_workers(t):
    check_decoding(t, [(37 * i) % 70 for i in range(40 if t.on_cpu else 300)], 1, 1, 16, 16, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "lengths, queries, heads, page, latent, rope, dtype",
    [
        ([131072], 1, 16, 64, 512, 64, torch.bfloat16),
        ([40001, 0, 63, 64, 65, 9000, 1], 1, 128, 64, 512, 64, torch.bfloat16),
        ([20000, 129, 2, 4097], 4, 20, 64, 512, 64, torch.bfloat16),
        ([(977 * i) % 3000 for i in range(300)], 1, 64, 64, 512, 64, torch.bfloat16),
        ([700, 90], 80, 64, 64, 512, 64, torch.bfloat16),
        ([5000, 77], 2, 40, 1, 256, 32, torch.float16),
        ([5000, 77], 1, 64, 48, 512, 0, torch.float16),
        ([5000, 77], 2, 16, 16, 512, 64, torch.float32),
    ],
)
def test_long_contexts_are_accurate_and_repeatable(t, lengths, queries, heads, page, latent, rope, dtype):
    arguments, first = check_decoding(t.of(dtype), lengths, queries, heads, page, latent, rope)
    for _ in range(20):
        assert all(map(torch.equal, flag_gems.flash_mla_with_kvcache(*arguments), first))


@pytest.mark.gpu
def test_one_graph_serves_every_length(t):
    cache, table, sequences = paged(t, [9000, 9000, 9000], 64, 576)
    q, lengths, graph = t(3, 1, 16, 576), integers(t, 1, 1, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = flag_gems.flash_mla_with_kvcache(q, cache, table, lengths, 512, None, None, 0.1)
    for now in ([9000, 5, 640], [1, 8999, 0]):
        lengths.copy_(integers(t, *now))
        graph.replay()
        for b, length in enumerate(now):
            assert_near(out[b, 0], attend(q[b, 0], sequences[b][:length], 512, 0.1)[0])


def listed(keys, indices):
    return keys[indices[(indices >= 0) & (indices < len(keys))].long()]


def test_sparse_prefill(t):
    queries, heads, latent, rope, tokens, chosen = (
        (5, 3, 16, 8, 40, 20) if t.on_cpu else (400, 128, 512, 64, 30000, 2048)
    )
    q, kv, sinks = t(queries, heads, latent + rope), t(tokens, 1, latent + rope), t(heads).float()
    indices, lengths = t.indices(tokens + 8, queries, 1, chosen).int() - 4, t.indices(chosen + 9, queries).int()
    lengths[0], sinks[1], sinks[2] = 0, math.inf, -math.inf
    arguments = q, kv, indices, 0.1, latent, sinks, lengths
    out, largest, lse = results = flag_gems.flash_mla_sparse_fwd(*arguments)
    for s in range(queries):
        keys = listed(kv[:, 0], indices[s, 0, : lengths[s]])
        exact = attend(q[s], keys, latent, 0.1, sinks)
        assert_near(out[s], exact[0])
        assert_near(lse[s], exact[1], 1e-5)
        logits = torch.nn.functional.pad(q[s].double() @ keys.double().T * 0.1, (0, 1), value=-math.inf)
        assert_near(largest[s], logits.amax(1), 1e-5)
    assert all(map(torch.equal, flag_gems.flash_mla_sparse_fwd(*arguments), results))


def test_sparse_groups_are_causal(t):
    q, kv, indices = t(1, 3, 4, 24), t(1, 3, 2, 24), integers(t, 2, 0, 1).expand(1, 3, 2, 3)
    out, lse = flag_gems.triton_sparse_mla_fwd_interface(q, kv, indices, d_v=16)
    for s, group in ((0, 0), (1, 1), (2, 1)):
        heads = slice(2 * group, 2 * group + 2)
        exact = attend(q[0, s, heads], kv[0, : s + 1, group], 16, 24**-0.5)
        assert_near(out[0, s, heads], exact[0])
        assert_near(lse[0, s, heads], exact[1] / math.log(2))


def fp8_cache(t, pages, page, size):
    """In FlashMLA's format for that head size, and the keys that it stands for."""
    tokens, groups = pages * page, 4 if size == 576 else 7
    values, ropes = t(tokens, size - 64).to(FP8), t(tokens, 64)
    exponents = t.indices(4, tokens, 8) + 124
    scales = t(tokens, 4).float().abs() if size == 576 else 2.0 ** (exponents[:, :7] - 127)
    keys = torch.cat([(values.float().view(tokens, groups, -1) * scales[..., None]).flatten(1).bfloat16(), ropes], 1)
    values, ropes = values.view(torch.uint8), ropes.view(torch.uint8)
    if size == 576:
        return torch.cat([values, scales.view(torch.uint8), ropes], 1).view(pages, page, 1, 656), keys
    data = torch.cat([torch.cat([values, ropes], 1).view(pages, -1), exponents.byte().view(pages, -1)], 1)
    return data.view(pages, page, 1, 584), keys


@pytest.mark.parametrize("size, is_fp8", [(576, False), (576, True), (512, True)])
def test_sparse_decoding(t, size, is_fp8):
    heads, chosen = (2, 9) if t.on_cpu else (64, 500)
    (cache, keys), (extra, extra_keys) = fp8_cache(t, 5, 64, size), fp8_cache(t, 3, 2, size)
    q, indices, lengths = t(2, 2, heads, size), t.indices(330, 2, 2, chosen).int() - 5, integers(t, 4, chosen)
    options = dict(indices=indices, topk_length=lengths, is_fp8_kvcache=is_fp8, out=t(2, 2, heads, 512))
    more = t.indices(7, 2, 2, 3 * (size == 512)).int() - 1
    if size == 512:
        options.update(extra_k_cache=extra, extra_indices_in_kvcache=more, attn_sink=t(heads).float())
    out, lse = flag_gems.flash_mla_with_kvcache(
        q, cache if is_fp8 else keys.view(5, 64, 1, -1), None, None, 512, **options
    )
    assert out is options["out"]
    for b, s in ((0, 0), (0, 1), (1, 0), (1, 1)):
        seen = torch.cat([listed(keys, indices[b, s, : lengths[b]]), listed(extra_keys, more[b, s])])
        exact = attend(q[b, s], seen, 512, size**-0.5, options.get("attn_sink"))
        assert_near(out[b, s], exact[0])
        assert_near(lse[b, :, s], exact[1], 1e-5)


def scores(q, keys, weights, starts, ends):
    logits = (torch.einsum("shd,td->sht", q.double(), keys.double()).relu() * weights[..., None]).sum(1)
    token = torch.arange(len(keys), device=q.device)
    return logits.where((token >= starts[:, None]) & (token < ends[:, None]), -math.inf)


def test_the_indexer_from_its_cache_to_its_choice(t):
    heads, size, page, length = (4, 32, 4, 22) if t.on_cpu else (64, 128, 64, 20011)
    pages = -(-length // page)
    table, k = torch.randperm(2 * pages, device=t.device).int().view(2, -1), t(2 * length, size)
    token = torch.arange(length, device=t.device)
    slots = (table[:, token // page].long() * page + token % page).flatten()
    cache = torch.full((2 * pages, page, size + 4), 255, dtype=torch.uint8, device=t.device)
    flag_gems.indexer_k_quant_and_cache(k, cache, slots, size, "ue8m0")
    values, scales = torch.empty_like(k, dtype=FP8), cache.new_empty(len(k), 4)
    flag_gems.cp_gather_indexer_k_quant_cache(cache, values, scales, table, integers(t, 0, length, 2 * length))
    scales = scales.view(torch.float32)
    keys = values.double() * scales
    assert_near(keys, k.double(), 0.04)

    q, weights = t(2, 2, heads, size).to(FP8), t(4, heads).float()
    starts, ends = integers(t, 0, 0, length, length), integers(t, length - 1, length, length + 6, length + 7)
    exact = scores(q.flatten(0, 1), keys, weights, starts, ends)
    logits = flag_gems.fp8_fp4_mqa_logits((q.flatten(0, 1), None), (values, scales), weights, starts, ends)
    assert_near(logits, exact, 1e-3)
    chosen = flag_gems.bucket_sort_topk(logits, starts, ends, 7)
    best = logits.topk(7)
    assert torch.equal(chosen.sort().values, best.indices.where(best.values > -math.inf, -1).int().sort().values)

    exact, lengths = torch.cat([exact[:2, :length], exact[2:, length:]]), (ends - starts).view(2, 2)
    by_token, plain = torch.empty_like(cache), t(2 * pages, page, 1, size)
    by_token.view(-1, size + 4)[slots] = torch.cat([values.view(torch.uint8), scales.view(torch.uint8)], 1)
    plain.view(-1, size)[slots] = keys.bfloat16()
    schedule = flag_gems.get_paged_mqa_logits_metadata(lengths, page, 132)
    for logits in (
        flag_gems.fp8_fp4_paged_mqa_logits((q, None), cache[:, :, None], weights, lengths, table, schedule, length),
        flag_gems.fp8_paged_mqa_logits(q, by_token[:, :, None], weights, lengths[:, 1], table, length),
        flag_gems.bf16_paged_mqa_logits(q.bfloat16(), plain, weights, lengths, table, schedule, length),
    ):
        assert_near(logits, exact, 1e-3)


def test_bad_calls_name_their_cause(t):
    q, cache, table, lengths = t(1, 1, 2, 24), t(2, 4, 1, 24), integers(t, 0, 1)[None], integers(t, 3)
    for arguments, options, cause in [
        ((q, t(2, 4, 2, 24), table, lengths, 16), {}, "one KV head"),
        ((q, cache, table, lengths, 32), {}, "values of 32"),
        ((q, cache, None, None, 16), {}, "give block_table"),
        ((q, cache.float(), table, lengths, 16), {}, "differ in dtype"),
        ((q, cache, table.float(), lengths, 16), {}, "block table must be"),
        ((q, cache, None, None, 16), dict(indices=table[None], causal=True), "causal must be False"),
        ((q, cache, None, None, 16), dict(indices=table[None], is_fp8_kvcache=True), "656 bytes"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=cause):
            flag_gems.flash_mla_with_kvcache(*arguments, **options)
