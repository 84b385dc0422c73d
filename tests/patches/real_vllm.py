"""Patches an installed vLLM, and calls our kernels through its own Python. A test runs this script."""

import dataclasses
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import flag_gems

outcomes = flag_gems.apply_gems_patches_to_vllm()

from vllm import _custom_ops  # noqa: E402
from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul  # noqa: E402
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size  # noqa: E402
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk  # noqa: E402
from vllm.model_executor.layers.layernorm import RMSNorm  # noqa: E402
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8  # noqa: E402
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding  # noqa: E402
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl, FlashAttentionMetadata  # noqa: E402
from vllm.v1.attention.ops.paged_attn import PagedAttention  # noqa: E402
from vllm.v1.attention.ops.vit_attn_wrappers import flash_attn_maxseqlen_wrapper  # noqa: E402


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=3e-2, atol=3e-2, check_dtype=False)


def compare(layer, *arguments):
    forwards = layer.forward_cuda, layer.forward_native
    assert_near(*[forward(*[each.clone() for each in arguments]) for forward in forwards])


def layers():
    x, residual = torch.randn(2, 5, 128)
    norm = RMSNorm(128)
    norm.weight.normal_()
    compare(norm, x)
    compare(norm, x, residual)
    compare(SiluAndMul(compile_native=False), x)
    compare(GeluAndMul("tanh"), x)
    for is_neox, turning in ((True, 32), (False, 16)):
        compare(RotaryEmbedding(32, turning, 64, 1e4, is_neox, torch.bfloat16), torch.randint(64, (5,)), x, residual)
    out = torch.empty_like(x)
    _custom_ops.rms_norm(out, x, norm.weight, 1e-6)
    assert_near(out, norm.forward_native(x))


def experts():
    logits = torch.randn(5, 8, dtype=torch.float32)
    weights, ids, _ = fused_topk(logits, logits, 2, False)
    assert_near((weights, ids), tuple(logits.softmax(-1).topk(2)))
    slots, blocks, total = moe_align_block_size(ids, 4, 8)
    slots, chosen = slots[: total.item()], blocks.repeat_interleave(4)[: total.item()]
    assert sorted(slots[slots < 10].tolist()) == list(range(10))
    assert torch.equal(ids.flatten()[slots[slots < 10]], chosen[slots < 10])


def eight_bits():
    x, weight = torch.randn(4, 256), torch.randn(128, 256).to(torch.float8_e4m3fn)
    values, scales = per_token_group_quant_fp8(x, 128, column_major_scales=True, use_ue8m0=False)
    out = _custom_ops.cutlass_scaled_mm(values, weight.t(), scales, torch.full_like(scales[:2, :1], 2**-8), x.dtype)
    assert_near(out, x.float() @ weight.float().t() / 256)


def attention():
    q, (k, v), one = torch.randn(20, 4, 64), torch.randn(2, 20, 2, 64), torch.ones((), dtype=torch.float32)
    operands = [each.transpose(0, 1).float() for each in (q, k, v)]
    layer = SimpleNamespace(**{f"_{x}_scale{kind}": value for x in "qkv" for kind, value in (("", one), ("_float", 1))})
    impl, slots = FlashAttentionImpl(4, 64, 0.125, 2, None, None, "auto"), torch.arange(16, 36)
    # Later versions keep keys and values side by side.
    cache = torch.zeros(3, 2, 16, 128) if "split" in impl.forward.__code__.co_names else torch.zeros(2, 3, 16, 2, 64)
    impl.do_kv_cache_update(layer, k, v, cache, slots)
    fields = [each.name for each in dataclasses.fields(FlashAttentionMetadata) if each.default is dataclasses.MISSING]
    known = dict(num_actual_tokens=20, max_query_len=20, max_seq_len=20, block_table=torch.tensor([[1, 2]]).int())
    known |= dict(query_start_loc=torch.tensor([0, 20]).int(), seq_lens=torch.tensor([20]).int())
    out = impl.forward(
        layer, q, k, v, cache, FlashAttentionMetadata(**dict.fromkeys(fields) | known), torch.empty_like(q)
    )
    assert_near(out, F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True).transpose(0, 1))
    seen = flash_attn_maxseqlen_wrapper(q[None], k[None], v[None], 1, False, 2)
    assert_near(seen[0], F.scaled_dot_product_attention(*operands, enable_gqa=True).transpose(0, 1))
    keys, values = PagedAttention.split_kv_cache(torch.zeros(2, 3, 2 * 64 * 16), 2, 64)
    PagedAttention.write_to_paged_cache(k, v, keys, values, slots, "auto", one, one)
    assert torch.equal(values[1].permute(2, 0, 1), v[:16])


torch.manual_seed(0)
torch.set_default_dtype(torch.bfloat16)
with set_current_vllm_config(VllmConfig()), torch.device(flag_gems.device), torch.inference_mode():
    for check in (layers, experts, eight_bits, attention):
        check()

print(flag_gems.stats())
assert all(each.applied for each in outcomes), [each for each in outcomes if not each.applied]
assert not any(row.stock for key, row in flag_gems.stats().items() if key.endswith("[flag_gems]"))
print("all agree")
