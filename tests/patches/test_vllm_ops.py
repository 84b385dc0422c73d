"""vLLM's `torch.ops` after `patch_empty_vllm()`, against their formulas."""

import importlib.util
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch.testing import assert_close

import flag_gems
from flag_gems.patches.targets import Skipped, check_schema
from flag_gems.patches.vllm_ops import PATCHES
from flag_gems.runtime.planning.schema import Schema

SCHEMAS = yaml.safe_load(Path(__file__).with_name("vllm_schemas.yaml").read_text())
BY_NAME = {patch.target.partition("::")[2]: patch for patch in PATCHES}
E4M3 = torch.float8_e4m3fn
C, MOE, CACHE = torch.ops._C, torch.ops._moe_C, torch.ops._C_cache_ops

without_vllm = pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM would take the call")


@pytest.fixture(autouse=True)
def patched():
    torch.manual_seed(0)
    assert all(outcome.applied for outcome in flag_gems.patch_empty_vllm())
    with torch.device(flag_gems.device):
        yield


def random(*shape):
    return torch.randn(shape).bfloat16()


def assert_near(ours, exact):
    assert_close(ours.float(), exact.float(), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("version", SCHEMAS)
def test_the_schemas_fit_vllms(version):
    library = torch.library.Library(f"vllm_{version.replace('.', '_')}", "FRAGMENT")
    names = [library.define(schema) for schema in SCHEMAS[version]]
    assert sorted(names) == sorted(BY_NAME)
    for name in names:
        schema = Schema(f"{library.ns}::{name}")
        assert check_schema(BY_NAME[name], schema) == len(schema.names)


@pytest.mark.parametrize(
    "changed",
    [
        "(Tensor input, Tensor! result, Tensor? weight, float epsilon) -> ()",
        "(Tensor! result, Tensor input, Tensor? weight) -> ()",
        "(Tensor! result, Tensor input, Tensor? weight, float epsilon, int offset) -> ()",
        "(Tensor! result, Tensor input, Tensor? weight, float epsilon) -> Tensor",
    ],
)
def test_a_changed_schema_is_noticed(changed):
    library = torch.library.Library("vllm_changed", "FRAGMENT")
    name = library.define(f"rms_norm_{abs(hash(changed))}{changed}")
    with pytest.raises(Skipped, match="schema has changed"):
        check_schema(BY_NAME["rms_norm"], Schema(f"vllm_changed::{name}"))


def test_norms():
    x, residual, weight = random(5, 3, 96)[..., :64], random(5, 3, 64), random(64)
    out = torch.empty_like(residual)
    for each in (weight, None):
        C.rms_norm(out, x, each, 1e-5)
        assert_near(out, F.rms_norm(x, [64], each, 1e-5))
    total = x + residual
    C.fused_add_rms_norm(x, residual, weight, 1e-5)
    assert torch.equal(residual, total)
    assert_near(x, F.rms_norm(total, [64], weight, 1e-5))
    assert flag_gems.stats()["_C::rms_norm [flag_gems]"].triton == 2


def test_activations():
    x, out = random(5, 80) * 2, random(5, 40)
    first, second = x.float().chunk(2, -1)
    for op, arguments, exact in [
        (C.silu_and_mul, (), F.silu(first) * second),
        (C.mul_and_silu, (), first * F.silu(second)),
        (C.gelu_and_mul, (), F.gelu(first) * second),
        (C.gelu_tanh_and_mul, (), F.gelu(first, approximate="tanh") * second),
        (C.silu_and_mul_with_clamp, (1.5,), F.silu(first.clamp(max=1.5)) * second.clamp(-1.5, 1.5)),
    ]:
        op(out, x, *arguments)
        assert_near(out, exact)


@without_vllm
def test_a_call_that_we_lack_raises_and_writes_nothing():
    x, out = random(2, 16), torch.zeros(2, 8).bfloat16()
    with pytest.raises(NotImplementedError, match="silu_and_mul_with_clamp.*alpha or beta"):
        C.silu_and_mul_with_clamp(out, x, 7.0, 1.702, 1.0)
    with pytest.raises(NotImplementedError, match="wrong shape"):
        C.silu_and_mul(out[:1], x)
    assert not out.any()


@pytest.mark.parametrize(
    "tokens, neox, turning, has_key", [((6,), True, 32, True), ((2, 3), False, 16, True), ((1,), True, 16, False)]
)
def test_rotary_embedding(tokens, neox, turning, has_key):
    qkv, cache, positions = random(*tokens, 8 * 32), random(20, turning), torch.randint(20, tokens)
    exact = qkv.float().unflatten(-1, (8, 32))
    cos, sin = cache[positions, None].float().chunk(2, -1)
    part = exact[..., : 6 if has_key else 4, :turning]
    first, second = part.chunk(2, -1) if neox else (part[..., ::2], part[..., 1::2])
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    q, k, _ = qkv.split([128, 64, 64], -1)
    C.rotary_embedding(positions, q, k.unflatten(-1, (2, 32)) if has_key else None, 32, cache, neox)
    assert_near(qkv, exact.flatten(-2))


@pytest.mark.parametrize("powers", [False, True])
def test_quantising(powers):
    x, values, scales = random(5, 256), torch.empty(5, 256, dtype=E4M3), torch.empty(2, 8).t()[:5]
    C.per_token_group_fp8_quant(x, values, scales, 128, 1e-10, -448.0, 448.0, powers, True, True)
    exact = x.float().view(5, 2, 128).abs().amax(-1) / 448
    assert_close(scales, exact.log2().ceil().exp2() if powers else exact)
    assert_close(values.float() * scales.repeat_interleave(128, -1), x.float(), rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("a_shape, b_shape", [((1,), (1,)), ((5, 1), (1, 256)), ((5, 1), (256, 1)), ((5, 2), (2, 2))])
def test_scaled_mm(a_shape, b_shape):
    a, b, out = random(5, 256).to(E4M3), random(256, 256).to(E4M3).t(), random(5, 256)
    a_scales, b_scales, bias = torch.rand(a_shape) / 4, torch.rand(b_shape) / 4, random(256)
    C.cutlass_scaled_mm(out, a, b, a_scales, b_scales, bias)
    if b_shape == (2, 2):
        a_scales, b_scales = a_scales.repeat_interleave(128, 1), b_scales.kron(torch.ones(128, 128))
    assert_near(out, (a.float() * a_scales) @ (b.float() * b_scales.view(-1, max(b_scales.shape))) + bias)


def test_repetition_penalties():
    logits, (in_prompt, in_output), penalties = torch.randn(3, 50), torch.rand(2, 3, 50) < 0.3, torch.rand(3) + 1
    factors = torch.where(in_prompt | in_output, penalties[:, None], 1)
    exact = torch.where(logits > 0, logits / factors, logits * factors)
    C.apply_repetition_penalties_(logits, in_prompt, in_output, penalties)
    assert_close(logits, exact)


def test_routing():
    logits, is_padding = torch.randn(4, 16), torch.tensor([False, False, False, True])
    weights, (ids, sources) = torch.empty(4, 2), torch.empty(2, 4, 2, dtype=torch.int32)
    MOE.topk_softmax(weights, ids, sources, logits, False, None, is_padding)
    best = logits.softmax(-1).topk(2)
    assert_close(weights[:3], best.values[:3])
    assert ids.tolist() == [*best.indices[:3].tolist(), [-1, -1]]
    weights, ids = MOE.grouped_topk(logits, 4, 4, 2, False, 2.5, torch.zeros(16), 1, is_padding)
    assert_close(weights[:3], 2.5 * logits.sigmoid().topk(2).values[:3])
    assert ids.tolist() == [*best.indices[:3].tolist(), [-1, -1]] and not weights[3].any()


@pytest.mark.parametrize(
    "expert_map, expected",
    [
        (None, ([0, 3, 6, 6, 1, 6, 6, 6, 2, 6, 6, 6], [1, 4, 7])),
        ([-1, 1, -1, -1, -1, -1, -1, 0], ([2, 6, 6, 6, 0, 3, 6, 6], [0, 1])),
    ],
)
def test_aligning(expert_map, expected):
    ids = torch.tensor([[1, 4], [7, 1], [-1, -1]], dtype=torch.int32)
    slots, blocks, total = (torch.empty(n, dtype=torch.int32) for n in (24, 6, 1))  # as vLLM sizes them
    MOE.moe_align_block_size(ids, 8, 4, slots, blocks, total, expert_map and torch.tensor(expert_map).int())
    count = total.item()
    assert (slots[:count].tolist(), blocks[: count // 4].tolist()) == expected


def test_moe_sum():
    x, out = random(4, 3, 32), random(4, 32)
    MOE.moe_sum(x, out)
    assert_near(out, x.float().sum(1))


def test_caches():
    (key, value), slots, one = random(2, 3, 2, 16), torch.tensor([5, -1, 2]), torch.ones(())
    exact = torch.zeros(2, 8, 2, 16).bfloat16()
    exact[:, [5, 2]] = torch.stack([key, value])[:, [0, 2]]
    exact = exact.view(2, 2, 4, 2, 16)  # of each: (block, offset, head, feature)
    both = torch.zeros(2, 2, 4, 32).bfloat16().transpose(1, 2).split(16, -1)  # side by side, as vLLM keeps them
    CACHE.reshape_and_cache_flash(key, value, *both, slots, "auto", one, one)
    assert torch.equal(torch.stack(both), exact)
    keys, values = torch.zeros(2, 2, 2, 4, 8).bfloat16(), torch.zeros(2, 2, 16, 4).bfloat16()
    CACHE.reshape_and_cache(key, value, keys, values, slots, "auto", one, one)
    assert torch.equal(keys.permute(0, 3, 1, 2, 4).flatten(3), exact[0])
    assert torch.equal(values.permute(0, 3, 1, 2), exact[1])
    latent = torch.zeros(2, 4, 32).bfloat16()
    CACHE.concat_and_cache_mla(key[:, 0], key[:, 1], latent, slots, "auto", one)
    assert torch.equal(latent, exact[0].flatten(2))


def test_the_ops_can_be_traced():
    def step(x, logits):
        out = torch.empty_like(x)
        C.rms_norm(out, x, None, 1e-6)
        return out, *MOE.grouped_topk(logits, 2, 1, 2, True, 1.0, logits[0], 1)

    x, logits = random(4, 32), torch.randn(4, 8)
    assert_close(torch.compile(step, backend="aot_eager", fullgraph=True)(x, logits), step(x, logits))


@pytest.mark.gpu
def test_the_ops_in_a_cuda_graph():
    x, normed, out = random(4, 64), random(4, 64), random(4, 32)

    def step():
        C.rms_norm(normed, x, None, 1e-6)
        C.silu_and_mul(out, normed)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    x.normal_()
    graph.replay()
    gate, up = F.rms_norm(x, [64], None, 1e-6).chunk(2, -1)
    assert_near(out, F.silu(gate) * up)
