"""On Hopper, matmul reaches Hopper's kernels. The calls are planned without compiling."""

import importlib

import pytest
import torch

from flag_gems.harness.calls import call
from flag_gems.runtime.backend import BackendState, get_backend_state
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.planner import Planning
from flag_gems.vendors.nvidia.driver import make_compile_only_driver

pytestmark = pytest.mark.interpreter

GLUON, PERSISTENT = "gems_matmul_warp_specialized", "gems_matmul_persistent"


def t(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


X, BATCH, BIAS, ONE = t(2048, 2048), t(4, 1024, 1024), t(2048), t(dtype=torch.float32)
INT8, FP8 = t(2048, 2048, dtype=torch.int8), t(2048, 2048, dtype=torch.float8_e4m3fn)
IMAGE, FILTERS = t(8, 32, 32, 512).permute(0, 3, 1, 2), t(512, 512, 1, 1)
GEOMETRY = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
CALLS = [
    (call("mm", X, X), GLUON),
    (call("mm.out", X, X, out=t(2048, 2048)), GLUON),
    (call("mm", t(16, 2048), X), PERSISTENT),
    (call("addmm", BIAS, X, X), GLUON),
    (call("addmm_", t(2048, 2048), X, X), PERSISTENT),
    (call("addmm.dtype", BIAS, X, X, torch.float32), GLUON),
    (call("_addmm_activation", BIAS, X, X), GLUON),
    (call("bmm", BATCH, BATCH), GLUON),
    (call("baddbmm", t(1024), BATCH, BATCH), GLUON),
    (call("baddbmm.dtype", t(1024), BATCH, BATCH, torch.float32), GLUON),
    (call("mv", X, BIAS), "gems_matvec"),
    (call("addmv", BIAS, X, BIAS), "gems_matvec"),
    (call("dot", BIAS, BIAS), "gems_matvec"),
    (call("_int_mm", INT8, INT8.t()), PERSISTENT),
    (call("_scaled_mm", FP8, FP8.t(), ONE, ONE, out_dtype=torch.bfloat16), GLUON),
    (call("_grouped_mm", t(4096, 1024), BATCH, t(4, dtype=torch.int32)), GLUON),
    (call("convolution", IMAGE, FILTERS, None, *GEOMETRY), GLUON),
    (call("convolution_backward", IMAGE, IMAGE, FILTERS, None, *GEOMETRY, [True, False, False]), GLUON),
]


@pytest.fixture(scope="module")
def hopper():
    get_backend_state().load()
    importlib.import_module("flag_gems.vendors.nvidia.hopper.ops.matmul.overrides")
    return BackendState({"GEMS_VENDOR": "nvidia", "ARCH": "hopper"})


@pytest.mark.parametrize("each, kernel", CALLS, ids=[each.key for each, _ in CALLS])
def test_the_fast_path_is_taken(hopper, each, kernel):
    planning = Planning(each.key, hopper, DryDriver(make_compile_only_driver("sm_90")), routes=False)
    variant = planning.plan_or_raise(describe(each.schema, each.arguments, "cuda", True)).launches[0].kernel.variant
    assert variant.name == kernel and dict(variant.options)["launch_pdl"]


def test_no_overload_is_missing_from_the_table(hopper):
    families = DECLARED["mm"].family, DECLARED["convolution"].family
    generic = {each.name for key, each in DECLARED.items() if each.family in families and len(hopper.planners(key)) < 2}
    assert generic == {"addbmm", "addr"}
