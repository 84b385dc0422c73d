"""The store, FlashInfer and CUTLASS.

Without a GPU the machine passes for an sm_90. A mock stands in for FlashInfer, and the CPU's product for CUTLASS's.
"""

import importlib.util
import inspect
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems import KERNEL_REGISTRY, extern
from flag_gems.extern import flashinfer, store
from flag_gems.runtime.observe.notices import KernelFailureWarning

INTERPRETED = flag_gems.vendor_name == "interpreter"
FLASH, CUDNN = "_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"


def load_mock():
    spec = importlib.util.spec_from_file_location("flashinfer", Path(__file__).with_name("mock_flashinfer.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setattr(store, "machine_target", lambda: "sm_90")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(flashinfer, "_failed", set())
    monkeypatch.setitem(sys.modules, "flashinfer", load_mock())
    return sys.modules["flashinfer"]


@pytest.fixture
def kernel(request):
    """Looks up a provider's kernel, as a function that also asserts that the provider took the call, or did not."""
    if INTERPRETED:
        request.getfixturevalue("pretend")
    extern.enable()

    def find(op, variant, name):
        if name in extern.get_store().reasons:
            pytest.skip(extern.get_store().reasons[name])
        resolved = KERNEL_REGISTRY.resolve(op, variant, name)

        def call(*args, taken=True, **kwargs):
            flag_gems.reset_stats()
            result = resolved(*args, **kwargs)
            (row,) = [row for key, row in flag_gems.stats().items() if key.endswith(f"[{name}]")]
            assert row.triton == taken, row
            return result

        return call

    return find


def random(*shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).to(flag_gems.device)


def assert_close(ours, exact, scale=1):
    torch.testing.assert_close(ours.double().cpu(), exact.double().cpu(), rtol=2e-2, atol=2e-2 * scale)


def exactly(*tensors):
    return [each.detach().cpu().double() for each in tensors]


@pytest.mark.parametrize(
    "target, spelled, cutlass, has_flashinfer",
    [
        ("sm_90a", "sm_90", True, True),
        ("Hopper", "sm_90", True, True),
        ("10.0", "sm_100", True, True),
        ("sm_120", "sm_120", False, True),
        ("sm_75", "sm_75", False, False),
        ("gfx942", "gfx942", False, False),
        (None, "sm_90", True, True),
    ],
)
def test_the_store_follows_the_target(pretend, target, spelled, cutlass, has_flashinfer):
    state = extern.enable(target, flashinfer=True, faster_transformer=True, cutlass=True)
    assert state is extern.get_store() and state.target == spelled
    assert (state.cutlass, state.cutlass_group_gemm, state.flashinfer) == (cutlass, cutlass, has_flashinfer)
    assert cutlass or f"needs sm_90a or sm_100a, and the target is {spelled}" in state.reasons["cutlass"]
    assert not state.faster_transformer and "faster_transformer: off (FasterTransformer" in str(state)


def test_what_is_wanted(pretend):
    assert set(extern.enable().reasons) == {"faster_transformer"}
    assert "has not turned it on" in extern.enable(cutlass=True).reasons["flashinfer"]
    assert set(extern.enable(cutlass=False).reasons) == {"faster_transformer", "cutlass"}
    with pytest.raises(ValueError, match="'sm90b' is no target"):
        extern.enable("sm90b")
    with pytest.raises(TypeError, match="cutlass must be"):
        extern.enable(cutlass="no")
    assert extern.get_store().flashinfer


def test_configure_runs_once_at_first_use_and_changes_no_default(pretend, monkeypatch):
    usual, changes = KERNEL_REGISTRY.resolve("rms_norm", "standard", "auto"), []
    monkeypatch.setattr(store.REGISTRY, "listeners", [*store.REGISTRY.listeners, lambda *each: changes.append(each)])
    assert not extern.enable().configured and not changes
    assert KERNEL_REGISTRY.list_available("rms_norm", "standard") == ["triton", "flashinfer"]
    assert extern.get_store().configured and changes
    changes.clear()
    extern.configure()
    assert KERNEL_REGISTRY.resolve("rms_norm", "standard", "auto") is usual and not changes


def test_a_provider_that_is_off_says_why(pretend, monkeypatch, tmp_path):
    def refusal():
        with pytest.raises(RuntimeError) as caught:
            KERNEL_REGISTRY.resolve("rms_norm", "standard", "flashinfer")
        return str(caught.value)

    extern.enable(flashinfer=False)
    assert "has not turned it on" in refusal()
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert not extern.enable().flashinfer and "is not installed" in refusal()
    monkeypatch.delitem(sys.modules, "flashinfer")
    (tmp_path / "flashinfer.py").write_text("raise OSError('no libcudart')")
    monkeypatch.syspath_prepend(tmp_path)
    extern.enable()
    with pytest.warns(UserWarning, match="flashinfer is off"):
        assert "OSError: no libcudart" in refusal() and not extern.get_store().flashinfer
    monkeypatch.setattr(store, "machine_target", lambda: None)
    assert extern.enable("sm_90a").flashinfer and "no GPU" in refusal()


def test_a_kernel_that_fails_to_compile_is_tried_once(pretend):
    attempts = []
    pretend.rmsnorm = lambda *args, **kwargs: attempts.append(1) or 1 / 0
    extern.enable()
    x, norm = random(2, 64), KERNEL_REGISTRY.resolve("rms_norm", "standard", "flashinfer")
    with pytest.warns(KernelFailureWarning, match="ZeroDivisionError"):
        results = [norm(x, x[0], 1e-6) for _ in range(2)]
    assert len(attempts) == 1 and torch.equal(results[1], flag_gems.model_rms_norm(x, x[0]))


def test_the_mock_has_the_real_signatures():
    real = pytest.importorskip("flashinfer")
    for name, mock in inspect.getmembers(load_mock(), inspect.isfunction):
        if not name.startswith("_"):
            theirs = inspect.signature(getattr(real, name)).parameters
            for position, ours in enumerate(inspect.signature(mock).parameters.values()):
                assert theirs[ours.name].default == ours.default
                assert ours.kind is ours.KEYWORD_ONLY or list(theirs)[position] == ours.name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", ["standard", "gemma"])
def test_flashinfer_norm(kernel, variant, dtype):
    norm, weight = kernel("rms_norm", variant, "flashinfer"), random(136, dtype=dtype)

    def exact(x):
        return F.rms_norm(*exactly(x), [136], exactly(weight)[0] + (variant == "gemma"), 1e-5)

    wide = random(2, 3, 272, dtype=dtype)
    for x in (wide[..., :136], wide[..., 1:137], wide[..., ::2], wide[0, 0, :136], wide[:1, 0, :136].expand(4, -1)):
        assert_close(norm(x, weight, 1e-5), exact(x))
    x, residual, before = *wide.chunk(2, -1), wide.clone()
    out, total = norm(x, weight, 1e-5, residual=residual)
    assert_close(out, exact(x + residual))
    assert torch.equal(total, x + residual) and torch.equal(wide, before)
    assert_close(norm(x.float(), weight.float(), 1e-5, taken=False), exact(x))
    assert norm(x, weight.requires_grad_(), 1e-5, taken=False).requires_grad


@pytest.mark.parametrize("op, form", [("swiglu", ()), ("geglu", ("none",)), ("geglu", ("tanh",))])
def test_flashinfer_activation(kernel, op, form):
    gated, (gate, up) = kernel(op, "standard", "flashinfer"), random(2, 3, 144).chunk(2, -1)
    wide_gate, wide_up = exactly(gate, up)
    exact = (F.gelu(wide_gate, approximate=form[0]) if form else F.silu(wide_gate)) * wide_up
    assert_close(gated(gate, up, *form), exact)
    assert_close(gated(gate.clone(), up.clone(), *form, taken=False), exact)
    assert_close(gated(gate[:, :2], up[:, :2], *form, taken=False), exact[:, :2])


@pytest.mark.parametrize(
    "batch, queries, keys, causal", [(2, 1, 300, False), (17, 1, 9, False), (2, 150, 150, True), (1, 5, 70, False)]
)
def test_flashinfer_attention(kernel, batch, queries, keys, causal):
    attention = kernel("attention", "standard", "flashinfer")
    q, (k, v) = random(batch, queries, 4, 128).transpose(1, 2), random(2, batch, 2, keys, 128)
    for scale in (None, 0.05):
        options = dict(is_causal=causal, scale=scale, enable_gqa=True)
        assert_close(attention(q, k, v, **options), F.scaled_dot_product_attention(*exactly(q, k, v), **options))
    if queries == 5:  # FlashInfer would anchor the mask at the last key, and PyTorch does at the first
        options = dict(is_causal=True, enable_gqa=True)
        exact = F.scaled_dot_product_attention(*exactly(q, k, v), **options)
        assert_close(attention(q, k, v, **options, taken=False), exact)


@pytest.mark.parametrize(
    "op, options", [(FLASH, (0.0, True)), (CUDNN, (None, True, 0.0, True))], ids=["flash", "cudnn"]
)
def test_flashinfer_behind_an_attention_backend(kernel, op, options):
    kernel(op, "default", "flashinfer")
    KERNEL_REGISTRY.prefer(op, "default", "flashinfer")
    operands = [each.transpose(1, 2).requires_grad_() for each in random(3, 2, 20, 2, 128)]
    wide, grad = [each.requires_grad_() for each in exactly(*operands)], random(2, 2, 20, 128)
    exact = F.scaled_dot_product_attention(*wide, is_causal=True)
    with flag_gems.only_enable(include=[op]):
        out = getattr(torch.ops.aten, op)(*operands, *options)[0]
        grads = torch.autograd.grad(out, operands, grad)  # from our logsumexp
    assert flag_gems.stats()[f"{op} [flashinfer]"].triton == 1 and out.stride() == operands[0].stride()
    for ours, expected in zip((out, *grads), (exact, *torch.autograd.grad(exact, wide, *exactly(grad)))):
        assert_close(ours, expected)


@pytest.mark.gpu
def test_providers_launch_on_the_current_stream(kernel):
    norm, mm, x = kernel("rms_norm", "standard", "flashinfer"), kernel("mm", "default", "cutlass"), random(64, 64)
    mm(norm(x, x[0], 1e-6), x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = mm(norm(x, x[0], 1e-6), x)
    x.normal_()
    graph.replay()
    assert_close(out, F.rms_norm(x, [64], x[0], 1e-6) @ x, 8)


def test_cutlass_products(kernel):
    mm, bmm = kernel("mm", "default", "cutlass"), kernel("bmm", "default", "cutlass")
    a, b = random(3, 24, 64), random(3, 64, 40)
    exact = torch.bmm(*exactly(a, b))
    for x in (a, a.mT.contiguous().mT):
        for y in (b, b.mT.contiguous().mT):
            assert_close(bmm(x, y), exact, 8)
            assert_close(mm(x[1], y[1]), exact[1], 8)
    assert_close(mm(a[0, :1], b[0]), exact[0, :1], 8)
    assert_close(bmm(a, b[:1].expand(3, -1, -1)), exactly(a)[0] @ exactly(b[0])[0], 8)
    assert_close(mm(a[0].half(), b[0].half(), taken=False), exact[0], 8)
    assert_close(mm(a[0], b[0, :, :35], taken=False), exact[0, :, :35], 8)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        mm(a[0], a[0])


def test_cutlass_behind_overrides(kernel):
    kernel("mm", "default", "cutlass")
    x, w = random(48, 64).requires_grad_(), random(3, 64, 40)
    ends = torch.tensor([16, 16, 48], dtype=torch.int32, device=x.device)
    with flag_gems.only_enable(include=["mm", "_grouped_mm"]):
        for op in ("mm", "_grouped_mm"):
            KERNEL_REGISTRY.prefer(op, "default", "cutlass")
        product = x @ w[0]
        product.relu_().backward(torch.ones_like(product))
        grouped = F.grouped_mm(x.detach(), w, offs=ends)
        assert [flag_gems.stats()[f"{op} [cutlass]"].triton > 0 for op in ("mm", "_grouped_mm")] == [True, True]
        extern.enable(cutlass=False)
        flag_gems.reset_stats()
        torch.mm(x, w[0])
        assert list(flag_gems.stats()) == ["mm"]
    wide_x, wide_w = exactly(x, w)
    assert_close(x.grad, (product > 0).double().cpu() @ wide_w[0].T, 8)
    assert_close(grouped, torch.cat([wide_x[:16] @ wide_w[0], wide_x[16:] @ wide_w[2]]), 8)


@pytest.mark.gpu
@pytest.mark.parametrize("m, fast", [(1, False), (50, True), (256, False)])
def test_cutlass_fp8(kernel, m, fast):
    scaled_mm = kernel("_scaled_mm", "default", "cutlass")
    a, b = random(m, 128, dtype=torch.float8_e4m3fn), random(64, 128, dtype=torch.float8_e4m3fn).t()
    scales = random(m, 1).float().abs(), random(1, 64).float().abs()
    taken = extern.get_store().target == "sm_90"
    out = scaled_mm(a, b, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast, taken=taken)
    assert_close(out, (a.cpu().double() @ b.cpu().double()) * scales[0].cpu() * scales[1].cpu(), 4)


@pytest.mark.gpu
def test_the_device_kernel_is_cutlass(kernel):
    mm, x = kernel("mm", "default", "cutlass"), random(256, 256)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mm(x, x)
        torch.cuda.synchronize()
    assert any("cutlass" in event.name for event in profile.events())
