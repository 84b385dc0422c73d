"""The public functions for serving. The accuracy suite checks the ops beneath them."""

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.fused.moe import reference as moe_reference
from flag_gems.fused.rope.reference import rotated
from flag_gems.harness.calls import tensors_in
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.dispatch.slots import load_kernels
from flag_gems.testing import suite
from flag_gems.testing.cases.fused import moe as fused_experts

t = Tensors(flag_gems.device, torch.float32)
E4M3 = torch.float8_e4m3fn

WITHOUT_GRADIENTS = {
    "add_rms_norm_inplace": "fused_norm",
    "norm_into": "fused_norm",
    "gated_into": "gated_activation",
    "rotary_inplace": "rotary",
    "mrope": "mrope",
    "write_cache": "reshape_and_cache",
    "write_latent_cache": "reshape_and_cache",
    "topk_softmax": "topk_softmax",
    "grouped_topk": "grouped_topk",
    "moe_align": "moe_align_block_size",
    "moe_sum": "moe_sum",
    "served_experts": "fused_experts_impl",
    "penalise": "apply_repetition_penalties",
    "sample_tokens": "sample_tokens",
    "append_tokens": "append_tokens",
    "quantise_groups": "per_token_group_quant_fp8",
    "quantise_groups_into": "per_token_group_quant_fp8",
    "scaled_matmul": "w8a8_block_fp8_matmul",
}


@pytest.fixture(autouse=True)
def seeded():
    load_kernels()  # some tests call `torch.ops.flag_gems` before any public function
    torch.manual_seed(0)


@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_opcheck(name):
    op = suite.all_ops()[WITHOUT_GRADIENTS[name]]
    dtype = torch.float32 if torch.float32 in op.dtypes else op.dtypes[-1]  # opcheck cannot compare fp8
    calls = [each for each in suite.own_calls(op, flag_gems.device, dtype) if each.key == f"flag_gems::{name}"]
    call = min(calls[:3], key=lambda each: each.tensors[0].numel() or 10**9).map_tensors(torch.clone)
    torch.library.opcheck(call.schema.overload, call.arguments)


def test_writes_are_in_place_and_seen_by_autograd():
    x, residual, weight = t(8, 3).t(), t(3, 8), t(8)
    total, saved = x + residual, (t(3, 8, grad=True) * residual).sum()
    results = flag_gems.fused_add_rms_norm(x, residual, [8], weight)
    assert results[0] is x and results[1] is residual
    torch.testing.assert_close((x, residual), (F.rms_norm(total, [8], weight, 1e-5), total))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_activations_into_a_tensor_and_by_hand():
    x, grad, out = t(3, 8, grad=True), t(3, 4), t(3, 4)
    gate, up = x.detach().chunk(2, 1)
    assert flag_gems.silu_and_mul_out(gate, up, out) is out
    torch.testing.assert_close(out, flag_gems.swiglu(x))
    assert flag_gems.silu_and_mul_with_clamp_out(gate, up, out, 0.5) is out
    torch.testing.assert_close(out, flag_gems.silu_and_mul_with_clamp(gate, up, 0.5))
    for name in ("swiglu", "geglu", "reglu"):
        (expected,) = torch.autograd.grad(getattr(flag_gems, name)(x), x, grad)
        torch.testing.assert_close(getattr(flag_gems, f"d{name}")(grad, x.detach()), expected)


def test_mrope_with_equal_positions_is_rope():
    q, k, table, positions = t(5, 32), t(5, 16), t(9, 16), t.indices(9, 5)
    expected = flag_gems.apply_rotary_pos_emb(q.view(5, 2, 16), k.view(5, 1, 16), *table.chunk(2, 1), positions)
    results = flag_gems.mrope(q, k, table, positions.expand(3, 5), 4, 2, 2, 16, 16)
    assert results[0] is q
    torch.testing.assert_close(results, [each.flatten(1) for each in expected])


def test_an_fp8_cache_holds_scaled_values():
    key, value, slots = t(2, 2, 16) * 1000, t(2, 2, 16), torch.tensor([5, 2], device=t.device)
    caches = torch.zeros(2, 2, 4, 2, 16, dtype=torch.uint8, device=t.device)
    flag_gems.reshape_and_cache_flash(key, value, *caches, slots, "fp8", 10.0, t().fill_(0.01))
    keys, values = caches.view(E4M3).float().flatten(1, 2)[:, slots]
    torch.testing.assert_close((keys * 10, values * 0.01), (key, value), rtol=0.07, atol=0.02)


def test_alignment():
    ids = torch.tensor([[2, 0], [2, 1], [0, 2]], device=t.device)
    slots, blocks, total = flag_gems.moe_align_block_size(ids, 2, 4)
    assert slots.tolist() == [1, 4, 3, 6, 0, 2, 5, 6, 6, 6]
    assert (blocks.tolist(), total.tolist()) == ([0, 1, 2, 2, -1], [8])
    outs = [torch.zeros_like(each) for each in (slots, blocks, total)]
    flag_gems.moe_align_block_size_triton(ids, 4, 2, *outs)
    torch.testing.assert_close(outs, [slots, blocks, total])
    assert len(flag_gems.moe_align_block_size(ids, 4, 4, pad_sorted_ids=True)[0]) == 20


def test_routers():
    logits, bias = t(3, 16), t(16)
    weights, ids, sources = t(3, 2), t.of(torch.int32)(3, 2).view(torch.uint32), t.of(torch.int32)(3, 2)
    flag_gems.topk_softmax(weights, ids, sources, logits)
    torch.testing.assert_close((weights, ids.view(torch.int32).long()), tuple(logits.softmax(1).topk(2)))
    expected = moe_reference.grouped_topk(logits, bias, 4, 2, 3, True, True, 2.0)
    torch.testing.assert_close(flag_gems.grouped_topk(logits, 4, 2, 3, True, 2.0, bias, 1), expected)


def test_quantised_products_are_near_the_exact_one():
    x, w = t(2, 3, 256), t(128, 256)
    w_q, w_scales = w.to(E4M3), torch.ones(1, 2, device=t.device)
    exact = x @ w_q.float().t()
    x_q, scales = flag_gems.per_token_group_quant_fp8(x, 128, column_major_scales=True)
    assert scales.stride() == (6, 1, 3)
    x_rows, row_scales = flag_gems.per_token_group_quant_fp8(x.flatten(0, 1), 256)
    by_row, by_block = t(6, 128), t(6, 128)
    flag_gems.cutlass_scaled_mm(by_row, x_rows, w_q.t(), row_scales, w_scales[0, :1])
    flag_gems.cutlass_scaled_mm(by_block, x_q.flatten(0, 1), w_q.t(), scales.flatten(0, 1), w_scales.t())
    for result in (
        flag_gems.w8a8_block_fp8_matmul(x_q, w_q, scales, w_scales, [128, 128]),
        flag_gems.fp8_matmul(*flag_gems.act_quant_triton(x, scale_fmt="ue8m0"), w_q, w_scales),
        by_row.view(2, 3, 128),
        by_block.view(2, 3, 128),
    ):
        assert (result - exact).norm() < 0.05 * exact.norm()


def test_experts_in_and_out_of_place():
    x, *operands = t(3, 16), t(4, 16, 16), t(4, 16, 8), t(3, 2), fused_experts.choices(t, 3, 2, 4)
    expected = moe_reference.experts(x, *operands, None, None, False, "gelu")[0]
    torch.testing.assert_close(flag_gems.outplace_fused_experts(x, *operands, "gelu"), expected, rtol=1e-4, atol=1e-4)
    assert flag_gems.inplace_fused_experts(x, *operands, activation="gelu", w2_bias=0 * t(4, 16)) is None
    torch.testing.assert_close(x, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(NotImplementedError, match="zero points"):
        flag_gems.fused_experts_impl(x, *operands, w1_zp=x)


def test_norm_module(device):
    module, x, residual = flag_gems.GemsRMSNorm(8, device=device), t(3, 8), t(3, 8)
    assert list(module.state_dict()) == ["weight"]
    torch.testing.assert_close(module(x), F.rms_norm(x, [8], eps=1e-6))
    expected = (F.rms_norm(x + residual, [8], eps=1e-6), x + residual)
    torch.testing.assert_close(module(x, residual), expected)
    torch.testing.assert_close((x, residual), expected)
    plain, x = flag_gems.modules.GemsRMSNorm((2, 4), elementwise_affine=False), t(3, 2, 4)
    torch.testing.assert_close(plain(x), F.rms_norm(x, [2, 4], eps=1e-6))
    torch.testing.assert_close(flag_gems.GemsSiluAndMul()(x, x), F.silu(x) * x)


def test_rope_module(device):
    module, q, k = flag_gems.GemsRope(8, 16, 100.0, False, torch.float32, device), t(2, 3, 4, 8), t(2, 3, 2, 8)
    angles = torch.outer(torch.arange(3.0), 100 ** -(torch.arange(4) / 4)).to(device)
    assert not module.state_dict()
    torch.testing.assert_close(module(q, k), [rotated(x, angles.cos(), angles.sin(), False) for x in (q, k)])


def test_yarn_has_the_frequencies_of_transformers():
    transformers = pytest.importorskip("transformers")
    options = dict(original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=0.5)
    parameters = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, **options)
    config = transformers.LlamaConfig(head_dim=32, max_position_embeddings=256, rope_parameters=parameters)
    frequencies, magnitude = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)
    module = flag_gems.GemsDeepseekYarnRoPE(32, 64, scaling_factor=4.0, **options)
    expected = torch.outer(torch.arange(256.0), frequencies).sin() * magnitude
    torch.testing.assert_close(module.sin_cached, expected, rtol=0, atol=1e-4)


def serving_step(x, w1, w2, table, positions):
    """Every function for serving, each on fresh outputs. x is (4, 128)."""
    heads, slots, ones = x.view(4, 8, 16), positions[0], x.new_ones(4, 1)
    weights, ids, sources = x.new_empty(4, 2), *[x.new_empty((4, 2), dtype=torch.int32) for _ in range(2)]
    flag_gems.topk_softmax(weights, ids, sources, x[:, :4])
    caches = [x.new_zeros(shape) for shape in [(2, 8, 4, 4, 4), (2, 8, 16, 4), (2, 4, 256)]]
    fp8_caches = [x.new_zeros((2, 4, 8, 16), dtype=torch.uint8) for _ in range(2)]
    flag_gems.reshape_and_cache(heads, heads, *caches[:2], slots, "auto", 1.0, 1.0)
    flag_gems.reshape_and_cache_flash(heads, heads, *fp8_caches, slots, "fp8", 0.5, ones[0])
    flag_gems.concat_and_cache_mla(x, x, caches[2], slots, "auto", ones[0])
    penalised, mixed, summed, scaled = x.clone(), x.clone(), x.new_empty(4, 16), x.new_empty(4, 4)
    flag_gems.apply_repetition_penalties(penalised, x > 0, x > 1, ones[:, 0] * 2)
    flag_gems.inplace_fused_experts(mixed, w1, w2, weights, ids, apply_router_weight_on_input=True)
    flag_gems.moe_sum(heads, summed)
    x_q, scales = flag_gems.per_token_group_quant_fp8(x, 128, column_major_scales=True)
    flag_gems.cutlass_scaled_mm(scaled, x_q, x_q.t(), scales, ones[0])
    return tensors_in(
        [
            *(weights, ids, sources, caches, fp8_caches, penalised, mixed, summed, scaled),
            flag_gems.mrope(x.clone(), x.clone(), table, positions, 4, 2, 2, 16, 16),
            flag_gems.apply_rotary_pos_emb(heads.clone(), heads.clone(), *table.chunk(2, 1), slots, inplace=True),
            flag_gems.fused_add_rms_norm(x.clone(), x.clone(), [128], None),
            flag_gems.silu_and_mul_out(x, x, torch.empty_like(x)),
            flag_gems.dswiglu(x[:, :64], x),
            flag_gems.grouped_topk(x[:, :16], 4, 2, 3, True, 2.0, x[0, :16], 1),
            flag_gems.moe_align_block_size(ids, 2, 4),
            flag_gems.fused_experts_impl(x, w1, w2, weights, ids),
            flag_gems.fp8_matmul(*flag_gems.act_quant_triton(x), x_q, ones[:1]),
        ]
    )


def serving_inputs():
    return t(4, 128), t(4, 16, 128) / 8, t(4, 128, 8), t(8, 16), torch.randperm(8, device=t.device)[:4].repeat(3, 1)


def test_serving_compiles_in_one_graph():
    inputs, backend = serving_inputs(), "aot_eager" if flag_gems.device == "cpu" else "inductor"
    torch.testing.assert_close(
        torch.compile(serving_step, fullgraph=True, backend=backend)(*inputs), serving_step(*inputs)
    )


def test_serving_under_autocast(device):
    inputs = serving_inputs()
    with torch.autocast(device, torch.bfloat16):
        results = serving_step(*inputs)
    torch.testing.assert_close(results, serving_step(*inputs), rtol=0.05, atol=0.1)


@pytest.mark.gpu
def test_serving_in_a_cuda_graph():
    inputs, graph = serving_inputs(), torch.cuda.CUDAGraph()
    serving_step(*inputs)
    with torch.cuda.graph(graph):
        captured = serving_step(*inputs)
    inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(captured, serving_step(*inputs))
