"""The checks of tools/cross_compile.py tell good machine code from bad."""

import runpy
import types
from pathlib import Path

import pytest
import torch

from flag_gems.harness.calls import call
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.planner import Planning
from flag_gems.vendors.amd import driver as amd
from flag_gems.vendors.nvidia import driver as nvidia

machine_code = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "tools/machine_code.py")))
pytestmark = pytest.mark.interpreter
TARGETS = pytest.mark.parametrize("target", ["sm_80", "gfx1100"])


def compiled(target, each):
    driver = (amd if target.startswith("gfx") else nvidia).make_compile_only_driver(target)
    planning = Planning(
        each.key, BackendState({"GEMS_VENDOR": driver.vendor.name, "ARCH": target}), driver, routes=False
    )
    plan = planning.plan_or_raise(describe(each.schema, each.arguments, "cuda", pretend=True))
    return plan.launches[0].kernel.compiled


@TARGETS
def test_a_strided_tensor_has_no_wide_loads(target):
    x = torch.empty(4097, dtype=torch.float16)
    assert machine_code.has_wide_loads(compiled(target, call("neg", x[:-1])))
    assert not machine_code.has_wide_loads(compiled(target, call("neg", x[::3])))


@TARGETS
def test_a_tile_compiles_with_an_operand_that_is_the_same_all_over_it(target):
    x, mask = torch.empty(24, 1536, 384).permute(2, 0, 1), torch.empty(24, 1, dtype=torch.bool)
    assert compiled(target, call("masked_fill.Scalar", x, mask, -1.0)).metadata.name.endswith("_tiled")


@TARGETS
def test_an_exact_float32_matmul_has_no_matrix_instructions(target):
    a = torch.empty(4, 4)
    half, exact = (compiled(target, call("mm", each, each)) for each in (a.half(), a))
    assert machine_code.multiplies(half) and machine_code.multiplies(exact)
    assert machine_code.has_matrix_instructions(half, target) and not machine_code.has_matrix_instructions(
        exact, target
    )
    assert not machine_code.excesses(half, 65536) and "shared memory" in machine_code.excesses(half, 64)[0]


def test_finds_a_wgmma_operand_that_is_overwritten():
    scores = "HGMMA.64x64x16.F32.BF16 R24, R152, gdesc[UR16], RZ, !UPT ;\n"
    product = "HGMMA.64x64x16.F32.BF16 R120, R{}, gdesc[UR24].tnspB, R120 ;\n"
    assert machine_code.shared_operands(scores + product.format(152)) == ["152"]
    assert not machine_code.shared_operands(scores + product.format(184))
