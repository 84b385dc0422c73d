"""A valid call that no kernel takes runs the op's PyTorch reference."""

import pytest
import torch

import flag_gems
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.dispatch import direct
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.dispatch.reference import REFERENCES
from flag_gems.runtime.dispatch.slots import load_kernels
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.testing import suite

t = Tensors(flag_gems.device, torch.float32)
OPS = {name: op for name, op in suite.all_ops().items() if op.family == "fused"}
FAILED = "the kernel failed to compile or load"


@pytest.fixture
def broken_compiler(monkeypatch):
    def launch(*args, **kwargs):
        raise RuntimeError("the compiler is broken")

    load_kernels()
    monkeypatch.setattr(PlanBuilder, "launch", launch)
    monkeypatch.setattr(notices, "warn_once", lambda *args: None)
    get_overrides().forget_plans()
    yield
    get_overrides().forget_plans()


def test_every_fused_op_has_a_reference():
    keys = {key for key, each in DECLARED.items() if each.family == "fused"}
    assert keys and keys <= REFERENCES.keys()


@pytest.mark.parametrize("name", OPS)
def test_the_reference_serves_when_nothing_compiles(name, broken_compiler):
    served = set()
    for call in suite.own_calls(OPS[name], flag_gems.device, OPS[name].dtypes[0]):
        if call.faults:
            continue
        expected, ours = call.copy(), call.copy()
        try:
            torch.manual_seed(0)
            results = expected.outputs(REFERENCES[call.key](*expected.arguments))
        except (RuntimeError, ValueError):
            with pytest.raises((RuntimeError, ValueError)):
                ours()
            continue
        torch.manual_seed(0)
        returned = ours.outputs(ours())
        fakes = call.map_tensors(
            lambda each: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
        )
        for mine, wanted, fake in zip(returned, results, fakes.outputs(fakes()), strict=True):
            assert mine.dtype == fake.dtype and (call.written or mine.stride() == fake.stride()), call
            torch.testing.assert_close(mine.float(), wanted.float(), rtol=0.02, atol=0.02, equal_nan=True)
        served.add(call.key)
    assert served and all(FAILED in flag_gems.stats()[key].reasons for key in served if not DECLARED[key].composed)


@pytest.mark.parametrize("replay", ["dispatcher", "direct"])
def test_invalid_calls_and_the_strict_policy_still_raise(replay):
    load_kernels()
    norm = torch.ops.flag_gems.norm if replay == "dispatcher" else direct.kernel_for("flag_gems::norm")
    x = t(2, 20000)
    torch.testing.assert_close(norm(x, None, None, None, 1e-5, "rms"), torch.rms_norm(x, [20000], eps=1e-5))
    assert flag_gems.stats()["flag_gems::norm"].reasons == {"rows are too long": 1}
    with pytest.raises(RuntimeError, match="as long as a row"):
        norm(x, None, t(1), None, 1e-5, "rms")
    with flag_gems.only_enable(include=[], policy="strict"), pytest.raises(NotImplementedError, match="strict"):
        norm(x, None, None, None, 1e-5, "rms")


def test_a_write_by_the_reference_is_seen_by_autograd(broken_compiler):
    x, residual = t(2, 8), t(2, 8)
    saved = (t(2, 8, grad=True) * residual).sum()
    flag_gems.fused_add_rms_norm(x, residual, [8], None)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


@pytest.mark.interpreter
def test_without_an_accelerator(python):
    code = """
        import flag_gems, torch
        x, head, labels = torch.randn(4, 8, requires_grad=True), torch.randn(5, 8), torch.arange(4)
        ours = flag_gems.fused_linear_cross_entropy(flag_gems.model_rms_norm(x, None), head, labels)
        eager = torch.nn.functional.cross_entropy(torch.rms_norm(x, [8], eps=1e-6) @ head.t(), labels)
        torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, x)) for loss in (ours, eager)])
        print(flag_gems.stats())
    """
    assert "no usable accelerator" in python(code, GEMS_VENDOR=None).stdout


@pytest.mark.interpreter
def test_fp8_is_fnuz_on_gfx94x(monkeypatch):
    fnuz = torch.float8_e4m3fnuz
    load_kernels()
    monkeypatch.setattr(type(get_backend_state()), "uses_fnuz", True)
    get_overrides().forget_plans()
    key, slots = torch.tensor([[[1, 2, -3, -1e-4, 1000]]]), torch.tensor([0])
    caches = torch.zeros(2, 1, 1, 1, 5, dtype=torch.uint8)
    flag_gems.reshape_and_cache_flash(key, key, *caches, slots, "fp8", 1.0, 1.0)
    x, w = t(3, 128), t(16, 128).to(fnuz)
    values, scales = flag_gems.per_token_group_quant_fp8(x, 128)
    product = flag_gems.fp8_matmul(values, scales, w, torch.ones(1, 1))
    get_overrides().forget_plans()
    assert caches.view(fnuz).float().view(2, 5).tolist() == [[1, 2, -3, 0, 240]] * 2
    assert values.dtype is fnuz and torch.equal(values.float(), (x / scales).to(fnuz).float())
    torch.testing.assert_close(product, (values.float() * scales @ w.float().t()).bfloat16())
    assert not any(each.stock for each in flag_gems.stats().values())
