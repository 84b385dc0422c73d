"""What the accuracy suite does not reach: other tiles than the default, and calls that stock lacks on a CPU."""

import itertools

import pytest
import torch

import flag_gems
from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.testing.conformance import check_call
from flag_gems.vendors.nvidia.hopper.ops.matmul.warp_specialized import cost_model

pytestmark = pytest.mark.matmul
needs_hopper = pytest.mark.skipif(get_backend_state().arch != "hopper", reason="needs Hopper's kernels")


@pytest.fixture
def t(device):
    torch.manual_seed(0)
    return Tensors(device, torch.bfloat16)


@pytest.fixture
def tuning():
    tuning = get_backend_state().tuning
    tuning.consulted = []
    get_overrides().forget_plans()
    yield tuning
    tuning.forced, tuning.consulted = {}, None
    get_overrides().forget_plans()


@needs_hopper
@pytest.mark.parametrize(("height", "width", "splits"), [(128, 256, 1), (128, 128, 3), (16, 32, 2)])
def test_tiles_of_the_persistent_kernel(t, tuning, height, width, splits):
    tuning.forced = {"matmul_persistent": dict(BLOCK_M=height, BLOCK_N=width, SPLITS=splits)}
    assert check_call(call("addmm", t(328), t(140, 328), t(328, 328).t())).decline is None
    assert tuning.consulted[0][0] == "matmul_persistent"


def _tile(height, width, turns=False):
    return dict(SPECIALISED=True, BLOCK_M=height, BLOCK_N=width, TURNS=turns)


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(128, 256), (192, 128), (192, 128, True), (128, 128, True), (128, 64)], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(520, 776, 8200), (2312, 2056, 4104)])
def test_warp_specialized_tiles_with_stream_k(t, tuning, tile, m, n, k):
    tuning.forced = {"matmul_specialised": _tile(*tile)}
    assert check_call(call("addmm", t(n), t(m, k), t(n, k).t())).decline is None
    assert {name for name, _, _ in tuning.consulted} == {"matmul_specialised"}


@needs_hopper
@pytest.mark.gpu
def test_stream_k_leaves_its_flags_clear_for_a_replay(t):
    a, b = t(16384, 768).t(), t(16384, 3072)
    with flag_gems.use_gems(include=["mm"], policy="strict"):
        expected, graph = a @ b, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = a @ b
    for _ in range(4):
        graph.replay()
        assert torch.equal(result, expected)
        b *= 2
        expected *= 2


@needs_hopper
@pytest.mark.gpu
def test_a_tile_that_cannot_promote_goes_to_the_portable_kernel(t, tuning):
    tuning.forced = {"matmul_specialised": _tile(128, 128, True)}
    fp8, one = t.of(torch.float8_e4m3fn), torch.ones((), device=t.device)
    check_call(call("_scaled_mm", fp8(1000, 272), fp8(1040, 272).t(), one, one, out_dtype=torch.bfloat16))
    assert tuning.consulted[-1][0] == "matmul"


@pytest.mark.parametrize("promoted", [False, True])
def test_stream_k_leaves_a_tiles_owner_the_most_steps(promoted):
    sizes = itertools.product((1, 3), (128, 768, 4160), (520, 3072), (1, 13, 64, 2004), (114, 132))
    choices = [(problem, cost_model.choose(problem, promoted)[1]) for problem in map(cost_model.Problem._make, sizes)]
    shared = [(problem.steps, *split) for problem, split in choices if split.peers]
    assert shared and all(0 < run <= steps - peers * run for steps, peers, run in shared)


@needs_hopper
def test_unaligned_operands_go_through_scratch_in_panels(t, tuning):
    tuning.forced = {"matmul_unaligned": dict(STAGING_BYTES=128 * 67 * 2)}
    for a, b in ((t(257, 67), t(131, 67).t()), (t(67, 257).t(), t(67, 136))):
        assert check_call(call("addmm", t(257, b.shape[1]), a, b)).decline is None
    assert "matmul" not in [name for name, _, _ in tuning.consulted]


@pytest.mark.parametrize("rows", [1, 5, 150])
def test_fp8_with_a_scale_for_each_row_and_column(t, rows):
    fp8, floats = t.of(torch.float8_e4m3fn), t.of(torch.float32)
    a, b, row_scales, column_scales, bias = fp8(rows, 272), fp8(80, 272).t(), floats(rows, 1), floats(1, 80), t(80)
    expected = a.double() @ b.double() * row_scales * column_scales + bias
    with flag_gems.use_gems(include=["_scaled_mm"], policy="strict"):
        result = torch._scaled_mm(a, b, row_scales, column_scales, bias, out_dtype=torch.bfloat16)
    assert (result - expected).norm() < 2**-8 * expected.norm()


def test_tf32_follows_the_setting(t, tuning):
    a, b = t(128, 128).float() + 2**-13, t(128, 128).float().t()
    with flag_gems.use_gems(include=["mm"], policy="strict"):
        try:
            torch.set_float32_matmul_precision("high")
            a @ b
        finally:
            torch.set_float32_matmul_precision("highest")
        result = a @ b
    assert [features["precision"] for _, features, _ in tuning.consulted] == ["tf32", "ieee"]
    assert (result - a.double() @ b.double()).norm() < 1e-6 * result.norm()


def test_a_group_is_untouched_by_nans_in_the_next(t):
    a, b = t(136, 72), t(136, 80)
    a[37:], b[37:] = torch.nan, torch.inf
    ends = torch.tensor([37, 136], dtype=torch.int32, device=t.device)
    with flag_gems.use_gems(include=["_grouped_mm"], policy="strict"):
        result = torch._grouped_mm(a.t(), b, ends)
    torch.testing.assert_close(result[0], a[:37].t() @ b[:37], atol=0.1, rtol=0.02)


def test_bad_bounds_of_groups_stay_inside_the_tensors(t):
    ends = torch.tensor([50, -7, 1000, 20], dtype=torch.int32, device=t.device)
    with flag_gems.use_gems(include=["_grouped_mm"], policy="strict"):
        a, weights, b = t(136, 72), t(4, 72, 80), t(136, 80)
        rows, depths = torch._grouped_mm(a, weights, ends), torch._grouped_mm(a.t(), b, ends)
    torch.testing.assert_close(rows[50:], a[50:] @ weights[2], atol=0.1, rtol=0.02)
    torch.testing.assert_close(depths[0], a[:50].t() @ b[:50], atol=0.1, rtol=0.02)
