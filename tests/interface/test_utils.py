"""What kernels in FlagGems' style import from `flag_gems.utils`, besides the tuner."""

import pytest
import torch
import triton
import triton.language as tl

from flag_gems.utils import device_info, get_device_properties, has_triton_tle, libentry, shape_utils
from flag_gems.utils import triton_lang_extension as tle
from flag_gems.utils.codegen_config_utils import get_codegen_config
from flag_gems.utils.limits import get_dtype_max, get_dtype_min
from flag_gems.utils.pointwise_dynamic import pointwise_dynamic
from flag_gems.utils.random_utils import philox_backend_seed_offset, uniform
from flag_gems.utils.triton_lang_helper import tl_extra_shim
from flag_gems.utils.type_utils import get_accumulator_dtype


@libentry()
@triton.jit
def extremes(ends, places, x, n):
    at = tl.arange(0, 8)
    dtype: tl.constexpr = x.type.element_ty
    low, high = tl.load(x + at, at < n, get_dtype_max(dtype)), tl.load(x + at, at < n, get_dtype_min(dtype))
    low, low_at = tl.reduce((low, at), 0, tle.minimum_with_index_tie_break_right)
    high, high_at = tl.reduce((high, at), 0, tle.maximum_with_index_tie_break_right)
    pair = tl.arange(0, 2)
    tl.store(ends + pair, tl.where(pair == 0, low, high))
    tl.store(places + pair, tl.where(pair == 0, low_at, high_at))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.uint8, torch.int64])
def test_limits_and_ties(dtype, device):
    x = torch.tensor([3, 9, 3, 9, 5], dtype=dtype, device=device)
    ends, places = x.new_empty(2), x.new_empty(2, dtype=torch.int32)
    extremes[(1,)](ends, places, x, 5)
    assert (ends.tolist(), places.tolist()) == ([3, 9], [2, 3])
    extremes[(1,)](ends, places, x, 0)
    most = torch.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    assert ends.tolist() == [most, -most if dtype.is_floating_point else torch.iinfo(dtype).min]


@pytest.mark.filterwarnings("ignore:Logical operators")
def test_logic_on_blocks_and_loads_without_other(device):
    @libentry()
    @triton.jit
    def kernel(out, x):
        at = tl.arange(0, 8)
        tl.store(out + at, tl.load(x + at, (at > 1 and at < 4) or at == 7), not at == 0)

    out = torch.ones(8, device=device)
    kernel[(1,)](out, torch.arange(8.0, device=device))
    assert out.tolist() == [1, 0, 2, 3, 0, 0, 0, 7]


def test_random_numbers_follow_the_seed(device):
    @libentry()
    @triton.jit(do_not_specialize=["seed", "offset"])
    def kernel(out, seed, offset):
        at = tl.arange(0, 1024)
        tl.store(out + at, uniform(seed, offset, at)[3])

    def draw():
        kernel[(1,)](out := torch.empty(1024, device=device), *philox_backend_seed_offset(1024))
        return out

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(draw(), first) and torch.isin(first, second).sum() < 4
    assert abs(first.mean() - 0.5) < 0.05 and first.min() >= 0 and first.max() < 1


def test_a_pointwise_function_writes_the_halves_of_one_tensor(device):
    @pointwise_dynamic(promotion_methods=[(0, "DEFAULT")] * 2, config=get_codegen_config())
    @triton.jit
    def kernel(x):
        return tl_extra_shim.pow(x, 2.0), tle.trunc(x)

    x, out = 3 * torch.randn(3, 4, device=device), torch.empty(3, 8, device=device)
    kernel.instantiate(2)(x, out0=out[:, :4], out1=out[:, 4:])
    torch.testing.assert_close(out, torch.cat([x * x, x.trunc()], 1))


def test_host_functions():
    x = torch.arange(12).view(3, 4)
    assert shape_utils.volume(x.shape) == 12 and shape_utils.c_contiguous_stride((2, 0, 3)) == (3, 3, 1)
    assert shape_utils.broadcast_shapes([(3, 1), (4,)]) == (3, 4)
    assert [shape_utils.bracket_next_power_of_2(n, 4, 16) for n in (1, 5, 99)] == [4, 8, 16]
    assert shape_utils.restride_dim(x, -1, (3, 2)).tolist() == [[0, 0], [4, 4], [8, 8]]
    overlaps = [shape_utils.has_internal_overlapping(each).name for each in (x.t(), x[0].expand(2, 4), x[:, :2])]
    assert overlaps == ["No", "Yes", "TooHard"]
    assert [get_accumulator_dtype(each) for each in (torch.bfloat16, torch.int8)] == [torch.float32, torch.int8]
    assert get_device_properties().multi_processor_count == device_info.get_device_info().sm_count > 0
    assert (device_info.get_device_capability() > (0, 0)) == hasattr(get_device_properties(), "major")
    assert not has_triton_tle(99)
