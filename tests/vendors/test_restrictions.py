"""A dtype, math function or limit that a vendor lacks declines those calls, and only those."""

import dataclasses
import re

import pytest
import torch

from flag_gems.harness.calls import call
from flag_gems.runtime import backend
from flag_gems.runtime.adapters.triton_private import GPUTarget
from flag_gems.runtime.devices.driver import CompileOnlyDriver, Hardware
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.planning.variants import runtime_types
from flag_gems.runtime.replay.python import PythonReplay
from flag_gems.runtime.vendor import Limits, known_vendors
from flag_gems.vendors.interpreter.driver import InterpreterDriver

pytestmark = pytest.mark.interpreter

STATE = backend.BackendState({"GEMS_VENDOR": "interpreter"})
NARROW = dict(support_fp64=False, support_bf16=False, support_int64=False)
x, n = torch.linspace(-3, 3, 40).view(5, 8), torch.arange(40, dtype=torch.int32)


def replay(key, **fields):
    """Runs calls of `key` in the interpreter as a vendor with `fields`. A declined one returns its reason."""
    driver = InterpreterDriver()
    driver.serve(dataclasses.replace(STATE.vendor, **fields))
    kernel = PythonReplay(Planning(key, STATE, driver, routes=False), lambda arguments, decline: str(decline)).kernel

    def run(each):
        args, kwargs = each.schema.unbind(each.arguments)
        return kernel(*args, **kwargs)

    return run, driver


@pytest.mark.parametrize(
    "each",
    [
        call("mul.Tensor", x, 2.5),
        call("add.Tensor", x, 1),
        call("add.Tensor", n, -7, alpha=3),
        call("add.Tensor", x.half(), x.half(), alpha=0.1),
        call("gt.Scalar", n, 2.5),
        call("fill_.Scalar", x.clone(), 0.1),
        call("_softmax", x, 1, False),
        call("sum.dim_IntList", x, [1]),
        call("native_layer_norm", x, [8], None, None, 1e-5),
        call("addmm", x[0, :5], x, x.t(), alpha=0.5),
    ],
    ids=lambda each: each.key,
)
def test_numbers_travel_in_32_bits(each):
    run, driver = replay(each.key, **NARROW)
    torch.testing.assert_close(run(each.copy()), each.copy()())
    types = {name for kernel in driver.kernels.values() for name in runtime_types(kernel.variant.signature)}
    assert types and not types & {"fp64", "i64"} and driver.native_source is None


@pytest.mark.parametrize(
    "each, reason",
    [
        (call("add.Tensor", x, x.double()), "dtype float64"),
        (call("_to_copy", x, dtype=torch.bfloat16), "dtype bfloat16"),
        (call("argmax", x), "dtype int64"),
        (call("fill_.Scalar", n.clone(), 16777217.0), "takes float64"),
        (call("uniform_", x.clone()), "Philox"),
    ],
    ids=lambda each: getattr(each, "key", ""),
)
def test_what_cannot_be_narrowed_is_declined(each, reason):
    assert reason in replay(each.key, **NARROW)[0](each)


def test_each_call_checks_that_its_integers_fit():
    run, _ = replay("add.Tensor", support_int64=False)
    for number in (5, 2**40, -(2**31), 2**31, 6):
        result = run(call("add.Tensor", n, number))
        assert torch.equal(result, n + number) if -(2**31) <= number < 2**31 else "32 bits" in result


def test_limits_cap_warps_and_decline_large_grids():
    run, driver = replay("neg", limits=Limits(warps=1, programs=2))
    assert torch.equal(run(call("neg", x)), -x)
    assert [dict(each.variant.options)["num_warps"] for each in driver.kernels.values()] == [1]
    assert run(call("neg", torch.ones(5000))) == "the grid is too large"


def compile_only(each, target=("cuda", 80, 32), shared_memory=166912, like="nvidia", **fields):
    vendor = dataclasses.replace(known_vendors()[like], **fields)
    driver = CompileOnlyDriver("cuda", GPUTarget(*target), Hardware(108, shared_memory), {}, vendor)
    return Planning(each.key, STATE, driver, routes=False).plan_or_raise(
        describe(each.schema, each.arguments, "cuda", pretend=True)
    )


@pytest.mark.parametrize(
    "each", [call("mul.Tensor", x, 2.5), call("add.Tensor", x, 1), call("fill_.Scalar", x, 0.1)], ids=str
)
def test_no_double_is_left_in_the_machine_code(each):
    (launch,) = compile_only(each, **NARROW).launches
    assert not re.search(r"\.f64\b", launch.kernel.compiled.asm["ptx"])


def test_a_kernel_that_computes_in_doubles_is_declined():
    each = call("_amp_update_scale_", x[0, :1], n[:1], x[1, :1], 2.0, 0.5, 100)
    assert str(compile_only(each, support_fp64=False).decline) == "arithmetic in float64"


def test_a_random_op_is_declined_before_it_is_compiled():
    assert "Philox" in str(compile_only(call("native_dropout", x, 0.5, True), **NARROW).decline)


def test_a_missing_math_function_declines_only_its_ops():
    assert str(compile_only(call("erfinv", x), missing_math=("erfinv",)).decline) == "the math function erfinv"
    assert compile_only(call("erfc", x), missing_math=("erfinv",)).launches


def test_a_vendor_supplies_what_its_library_lacks():
    each, gfx942 = call("special_ndtri", x), ("hip", "gfx942", 64)
    assert str(compile_only(each, gfx942, like="hygon").decline) == "the math function normcdfinv"
    assert compile_only(each, gfx942, like="amd").launches


def test_a_vendors_math_function_replaces_the_librarys(tmp_path, monkeypatch):
    (tmp_path / "gamma").mkdir()
    (tmp_path / "gamma/maths.py").write_text("import triton\n\n@triton.jit\ndef erfinv(x):\n    return x * 1024.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    (launch,) = compile_only(call("erfinv", x), package="gamma", missing_math=("erfinv",)).launches
    assert "1.024000e+03" in launch.kernel.compiled.asm["ttir"]


def test_a_float8_type_that_the_target_lacks_is_declined():
    a, scale = torch.zeros(32, 32, dtype=torch.float8_e4m3fn), torch.ones(())
    each = call("_scaled_mm", a, a.t(), scale, scale, out_dtype=torch.bfloat16)
    assert str(compile_only(each).decline) == "dtype float8_e4m3fn"


def test_a_pipeline_loses_the_stages_that_do_not_fit():
    a = torch.empty(512, 512, dtype=torch.float16, device="meta")
    kernel = compile_only(call("mm", a, a), shared_memory=20000).launches[0].kernel
    assert 0 < kernel.compiled.metadata.shared <= 20000 and kernel.compiled.metadata.num_stages == 2
