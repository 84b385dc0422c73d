"""`apply_gems_patches_to_vllm()`, against a mock package and, if it is installed, against vLLM."""

import contextlib
import importlib.util
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.patches import vllm_layers, vllm_ops

HAS_VLLM = importlib.util.find_spec("vllm") is not None
THEIRS = "vLLM's own"
MOCK = {
    "model_executor/layers/layernorm.py": f"""
        class RMSNorm:
            has_weight, variance_epsilon, variance_size_override = True, 1e-5, None
            def forward_cuda(self, x, residual=None, gain=1.0):
                return {THEIRS!r}
        """,
    "model_executor/layers/activation.py": "class SiluAndMul:\n def forward_cuda(self, gate, up): pass",
    "model_executor/layers/rotary_embedding.py": "raise OSError('no libcuda')",
    "v1/attention/ops/paged_attn.py": f"""
        class PagedAttention:
            @staticmethod
            def write_to_paged_cache(
                key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale, interleaved_v
            ):
                return {THEIRS!r}
        """,
    "v1/attention/backends/flash_attn.py": f"""
        def flash_attn_varlen_func(
            q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, seqused_k=None, causal=False, block_table=None,
            out=None, scheduler_metadata=None, k_descale=None, fa_version=2, cp_world_size=1, mask_mod=None,
        ):
            return {THEIRS!r}
        """,
    # In namespaces of their own, since an op's patch lasts as long as the process.
    "_C.py": """
        import torch
        library = torch.library.Library("mock_C", "FRAGMENT")
        library.define("silu_and_mul_with_clamp(Tensor! result, Tensor input, float limit, float alpha=1.0,"
                       " float beta=0.0, Tensor? novel=None) -> ()")
        library.define("rms_norm(Tensor input, Tensor weight, float epsilon) -> Tensor")
        for key in ("CPU", "CUDA"):
            library.impl("silu_and_mul_with_clamp", lambda result, *rest: result.fill_(9) is None or None, key)
        """,
}


def take_vllm_out():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "vllm"}


@contextlib.contextmanager
def as_vllm(modules):
    """Those that are imported meanwhile join `modules`."""
    renamed = [each._replace(schema=f"mock{each.schema}") for each in vllm_ops.PATCHES]
    real = take_vllm_out()
    sys.modules.update(modules)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vllm_ops, "PATCHES", renamed)
            yield patch
    finally:
        modules.update(take_vllm_out())
        sys.modules.update(real)


@pytest.fixture(scope="session")
def patched_package(tmp_path_factory):
    """Once a process, since its ops can be defined and patched only once."""
    root, modules = tmp_path_factory.mktemp("site"), {}
    for name, source in {"__init__.py": "", **MOCK}.items():
        (root / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "vllm" / name).write_text(textwrap.dedent(source))
    with as_vllm(modules) as patch, pytest.warns(UserWarning, match="vLLM keeps its own kernels.*mock_C::rms_norm"):
        patch.syspath_prepend(root)
        return modules, flag_gems.apply_gems_patches_to_vllm(verbose=False)


@pytest.fixture
def mock(patched_package):
    """The outcomes of patching it, by target."""
    modules, outcomes = patched_package
    with as_vllm(modules):
        yield {each.target.rpartition("layers.")[2].removeprefix("vllm.v1.attention."): each for each in outcomes}


def test_what_has_moved_is_skipped_and_reported(mock, capsys):
    reasons = {target: each.reason for target, each in mock.items() if not each.applied}
    assert reasons.pop("mock_C::rms_norm").startswith("its schema has changed, to mock_C::rms_norm(Tensor input")
    assert reasons == {
        "activation.SiluAndMul.forward_cuda": "its parameters have changed, to (self, gate, up)",
        "rotary_embedding.RotaryEmbedding.forward_cuda": "OSError: no libcuda",
        "backends.fa_utils.flash_attn_varlen_func": "ModuleNotFoundError: No module named "
        "'vllm.v1.attention.backends.fa_utils'",
    }
    layer = sys.modules["vllm.model_executor.layers.layernorm"].RMSNorm
    once = layer.forward_cuda
    with pytest.warns(UserWarning):
        again = flag_gems.apply_gems_patches_to_vllm()
    assert again == list(mock.values()) and layer.forward_cuda is once
    printed = capsys.readouterr().out
    assert printed.count("flag_gems: skipped") == 4 and "patched mock_moe_C::moe_sum" in printed


def test_vllms_op_takes_what_ours_declines(mock, device):
    op, x = torch.ops.mock_C.silu_and_mul_with_clamp, torch.ones(2, 8, device=device)
    out = x[:, :4].clone()
    op(out, x, 7.0)
    torch.testing.assert_close(out, F.silu(x[:, :4]))
    for arguments in [(x, 7.0, 2.0), (x, 7.0, 1.0, 0.0, x), (x.int(), 7.0)]:
        op(out.zero_(), *arguments)
        assert (out == 9).all()
    assert "novel" in flag_gems.stats()["mock_C::silu_and_mul_with_clamp [flag_gems]"].reasons


def test_vllms_layer_takes_what_ours_declines(mock, device):
    layer, x = sys.modules["vllm.model_executor.layers.layernorm"].RMSNorm(), torch.randn(3, 16, device=device)
    assert layer.forward_cuda(x) == THEIRS  # it has no weight yet
    layer.weight = torch.nn.Parameter(x[0].clone())
    torch.testing.assert_close(layer.forward_cuda(x, gain=1.0), F.rms_norm(x, [16], x[0], 1e-5))
    out, total = layer.forward_cuda(x.clone(), x.clone())
    torch.testing.assert_close((out, total), (F.rms_norm(2 * x, [16], x[0], 1e-5), 2 * x))
    assert layer.forward_cuda(x, gain=2.0) == layer.forward_cuda(x.half()) == layer.forward_cuda(x[:, :8]) == THEIRS


def test_a_static_method_stays_one(mock, device):
    write = sys.modules["vllm.v1.attention.ops.paged_attn"].PagedAttention().write_to_paged_cache
    with torch.device(device):
        key, caches, slots = (
            torch.ones(1, 1, 4),
            (torch.zeros(1, 1, 1, 2, 4), torch.zeros(1, 1, 4, 2)),
            torch.tensor([[1]]),
        )
    assert write(key, key, *caches, slots, "auto", None, None, True) == THEIRS
    write(key, 2 * key, *caches, slots, "auto", None, None, False)
    assert [each.sum().item() for each in caches] == [4, 8]


def test_attention(mock, device):
    attend = sys.modules["vllm.v1.attention.backends.flash_attn"].flash_attn_varlen_func
    with torch.device(device):
        q, pages = torch.randn(3, 4, 32).half(), torch.tensor([[2, 0]]).int()
        k, v = torch.randn(3, 2, 16, 64).half().transpose(1, 2).split(32, -1)
        call = dict(cu_seqlens_q=torch.tensor([0, 3]).int(), seqused_k=torch.tensor([20]).int(), block_table=pages)
        call |= dict(max_seqlen_q=3, max_seqlen_k=20, causal=True, out=torch.empty_like(q), cp_world_size=1)
        call |= dict(scheduler_metadata=torch.zeros(4), k_descale=torch.ones(1, 2), fa_version=3, mask_mod=None)
        seen = torch.ones(3, 20, dtype=torch.bool).tril(17)
    operands = [each.transpose(0, 1).float() for each in (q, *(x[pages[0]].flatten(0, 1)[:20] for x in (k, v)))]
    exact = F.scaled_dot_product_attention(*operands, seen, enable_gqa=True).transpose(0, 1)
    assert attend(q, k, v, **call) is call["out"]
    torch.testing.assert_close(call["out"].float(), exact, rtol=5e-3, atol=5e-3)
    for unusual in (dict(cp_world_size=2), dict(mask_mod=print), dict(causal=pages)):
        assert attend(q, k, v, **call | unusual) == THEIRS
    assert attend(q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn), **call) == THEIRS


def test_nothing_is_patched_if_results_must_not_depend_on_the_batch(mock, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.warns(UserWarning, match="VLLM_BATCH_INVARIANT"):
        outcomes = flag_gems.apply_gems_patches_to_vllm(verbose=False)
    assert len(outcomes) == len(vllm_ops.PATCHES) + len(vllm_layers.PATCHES)
    assert not any(each.applied for each in outcomes)


def test_without_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ModuleNotFoundError, match="patch_empty_vllm"):
        flag_gems.apply_gems_patches_to_vllm()


@pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM")
def test_the_real_layers(python):
    assert "all agree" in python(Path(__file__).with_name("real_vllm.py").read_text()).stdout
