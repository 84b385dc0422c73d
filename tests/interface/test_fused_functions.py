"""FlagGems' functions over the fused ops, against formulas that share no code with the references."""

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.harness.tensors import Tensors

t = Tensors(flag_gems.device, torch.float32)
LENGTHS = [3, 0, 2]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=t.device)


def sylvester(size):
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)], device=t.device)


@pytest.fixture(autouse=True)
def only_kernels():
    with flag_gems.only_enable(include=[], policy="strict"):
        yield


WITH_GRADIENTS = {
    "matmul": (flag_gems.matmul_bias_activation, lambda a, b, c: (a @ b + c).relu(), [(5, 6), (6, 7), (7,)]),
    "softmax": (lambda x: flag_gems.scaled_softmax_forward(x, 0.3), lambda x: (x * 0.3).softmax(-1), [(2, 3, 9)]),
    "hadamard": (lambda x: flag_gems.hadamard_transform(x, 0.5), lambda x: x @ sylvester(12) * 0.5, [(2, 3, 12)]),
    "pack": (
        lambda x: flag_gems.pack_seq_triton(x, ints(*LENGTHS), -1.0),
        lambda x: torch.nn.utils.rnn.pad_sequence(x[:5].split(LENGTHS), True, -1.0),
        [(6, 2, 4)],
    ),
    "unpack": (
        lambda x: flag_gems.unpack_seq_triton(x, ints(*LENGTHS)),
        lambda x: torch.cat([rows[:length] for rows, length in zip(x, LENGTHS)]),
        [(3, 4, 2, 4)],
    ),
}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_values_and_gradients(name):
    *functions, shapes = WITH_GRADIENTS[name]
    inputs = [t(*shape, grad=True) for shape in shapes]
    ours, eager = (function(*inputs) for function in functions)
    grad = t(*eager.shape)
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, inputs, grad)) for y in (ours, eager)])


def test_packing_fp8_and_bad_lengths():
    x = t.of(torch.float8_e4m3fn)(5, 4)
    padded = flag_gems.pack_seq_triton(x, ints(*LENGTHS))
    assert (padded[1].float() == -448).all()
    assert torch.equal(flag_gems.unpack_seq_triton(padded, ints(*LENGTHS)).float(), x.float())
    for call, message in (
        (lambda: flag_gems.pack_seq_triton(x, ints(3, 3)), "add up to 6"),
        (lambda: flag_gems.pack_seq_triton(x, ints(3, -1)), "negative"),
        (lambda: flag_gems.pack_seq_triton(x.view(torch.uint8), ints(3)), "pad_value"),
        (lambda: flag_gems.unpack_seq_triton(padded, ints(4, 0, 0)), "only 3 steps"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()


def test_top_k_per_row():
    logits, indices = t(4, 30), ints(0).new_zeros(4, 5)

    def expected(starts, ends):
        best = [row[start:end].argsort(descending=True)[:5].tolist() for row, start, end in zip(logits, starts, ends)]
        return [each + [-1] * (5 - len(each)) for each in best]

    bounds = [0, 4, 9, 28], [30, 20, 9, 30]
    flag_gems.top_k_per_row_prefill(logits, ints(*bounds[0]), ints(*bounds[1]), indices, 4, 30, 1, 5)
    assert indices.tolist() == expected(*bounds)
    for lengths in (ints(20, 4), ints(19, 20, 3, 4).view(2, 2)):
        flag_gems.top_k_per_row_decode(logits, 2, lengths, indices.zero_(), 4, 30, 1, 5)
        assert indices.tolist() == expected([0] * 4, [19, 20, 3, 4])
    with pytest.raises(ValueError, match="strides"):
        flag_gems.top_k_per_row_decode(logits, 2, lengths, indices, 4, 1, 4, 5)


def test_softplus_router():
    logits, bias, table, words = t(3, 10), t(10), t.indices(10, 6, 2).int(), ints(5, 0, 5)
    values, outs = F.softplus(logits).sqrt(), (t(3, 2), *ints(0).new_zeros(2, 3, 2))
    for options, best in (((bias,), (values + bias).topk(2).indices), ((None, words, table), table[words].long())):
        flag_gems.topk_softplus_sqrt(*outs, logits, True, 1.5, *options)
        torch.testing.assert_close(outs[0], 1.5 * F.normalize(values.gather(1, best), p=1))
        assert outs[1].tolist() == best.tolist() and outs[2].flatten().tolist() == list(range(6))


def test_a_layer_between_hyper_connections():
    streams, weight, scales, bias = t(2, 3, 2, 16), t(8, 32) / 6, t(3), t(8)
    logits = F.rms_norm(streams.flatten(2), [32], eps=1e-6) @ weight.t() * scales[[0, 0, 1, 1, 2, 2, 2, 2]] + bias
    post, mix, x = flag_gems.mhc_pre(streams, weight, scales, bias, 1e-6, 0.0, 0.0, 2.0, 100)
    torch.testing.assert_close(x, torch.einsum("bts,btsh->bth", logits[..., :2].sigmoid(), streams))
    diagonal = (logits[..., 4:] @ logits.new_tensor([0.5, -0.5, -0.5, 0.5])).sigmoid()  # Sinkhorn's limit for 2 x 2
    torch.testing.assert_close(mix[..., 1, 1], diagonal, atol=0.02, rtol=0)
    expected = 2 * logits[..., 2:4, None].sigmoid() * x[:, :, None] + torch.einsum("btji,btjh->btih", mix, streams)
    torch.testing.assert_close(flag_gems.mhc_post(x, streams, post, mix), expected)
    out = flag_gems.hc_head_fused_kernel(streams[0], weight[:2], scales[:1], bias[:2], t(3, 16), 16, 1e-6, 0.0, 2)
    torch.testing.assert_close(out, x[0])


@pytest.mark.parametrize("size", [1.0, 1e-8])
def test_the_implicit_gradient_is_that_of_many_steps(size):
    logits, grad = t(5, 4, 4, grad=True), t(5, 4, 4) * size
    with flag_gems.disable():
        result, _ = flag_gems.sinkhorn_forward(logits, 200)
    ours = flag_gems.mhc_bwd(flag_gems.sinkhorn_forward(logits.detach(), 60)[0], grad)
    torch.testing.assert_close(ours, torch.autograd.grad(result, logits, grad)[0], atol=1e-4 * size, rtol=0)


def test_the_implicit_gradient_of_a_result_that_has_not_converged():
    logits, grad = 2 * t(256, 4, 4), t(256, 4, 4)
    ours = flag_gems.mhc_bwd(flag_gems.sinkhorn_forward(logits, 3)[0], grad)
    assert max(ours.sum(1).abs().max(), ours.sum(2).abs().max()) < 1e-3  # adding to a row or a column changes nothing


def test_experts_in_the_layout_of_gptq_and_awq():
    def quantised(n, k):
        levels, zeros, scales = t.indices(16, 2, n, k), t.indices(16, 2, n, k // 32), t(2, n, k // 32) / 30
        dense = (levels - zeros.repeat_interleave(32, 2)) * scales.repeat_interleave(32, 2)
        packed = levels[..., 0::2] + 16 * levels[..., 1::2], zeros[:, 0::2] + 16 * zeros[:, 1::2]
        return dense, *(each.to(torch.uint8) for each in packed), scales

    (d1, w1, z1, s1), (d2, w2, z2, s2) = quantised(64, 64), quantised(64, 32)
    x, routing = t(3, 64), t(3, 2).softmax(1).topk(2)
    options = dict(w1_scale=s1, w2_scale=s2, w1_zp=z1, w2_zp=z2, block_shape=[0, 32])
    ours = flag_gems.fused_experts_impl(x, w1, w2, *routing, use_int4_w4a16=True, **options)
    torch.testing.assert_close(ours, flag_gems.moe_experts(x, d1, d2, *routing), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="two to a byte"):
        flag_gems.fused_experts_impl(x, w1, w2, *routing, use_int8_w8a16=True, **options)


def test_torch_compile_takes_them_whole():
    def function(x, streams, weight, ends):
        y = flag_gems.scaled_softmax_forward(flag_gems.hadamard_transform(x), 0.5)
        y = flag_gems.matmul_bias_activation(y, weight, weight[0])
        post, mix, merged = flag_gems.mhc_pre(streams, weight, weight[0, :3], weight[1], 1e-6, 0.0, 0.0, 2.0, 2)
        indices = ends.new_empty((3, 2))
        flag_gems.top_k_per_row_decode(merged, 1, ends, indices, 3, 4, 1, 2)
        return y, flag_gems.mhc_post(merged, streams, post, flag_gems.sinkhorn_forward(mix, 2)[0]), indices

    inputs = t(3, 8, grad=True), t(3, 2, 4), t(8, 8), ints(4, 1, 3)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    results = [each(*inputs) for each in (compiled, function)]
    torch.testing.assert_close(*[(*each, torch.autograd.grad(each[0].sum(), inputs[0])) for each in results])
