"""`flag_gems.utils`: pointwise ops of a user's own."""

import pytest
import torch
import triton
import triton.language as tl

import flag_gems
from flag_gems.runtime.declare import DECLARATIONS
from flag_gems.runtime.planning.planner import Planning
from flag_gems.utils import pointwise_dynamic, tl_extra_shim

erf = tl_extra_shim.erf


@pointwise_dynamic(is_tensor=[True, True, False], promotion_methods=[(0, 1, "DEFAULT")])
@triton.jit
def axpy(x, y, alpha):
    return x * alpha + y


@pointwise_dynamic(num_outputs=2, promotion_methods=[((0, 1), "INT_TO_FLOAT"), (0, 1, "ALWAYS_BOOL")])
@triton.jit
def ratio_and_order(x, y):
    return x / y, x < y


@triton.jit
def first(x, y):
    return x


def test_broadcasts_promotes_and_keeps_strides(device):
    x, y = torch.randn(70, 300, device=device).t(), torch.randn(70, device=device).bfloat16()
    result, expected = axpy(x, y, 0.5), x * 0.5 + y
    torch.testing.assert_close(result, expected, check_stride=True)
    assert axpy(x[:0], y, 2).shape == (0, 70)
    torch.testing.assert_close(axpy(x, torch.tensor(3.0), 2), x * 2 + 3)


def test_numbers_keep_their_precision_and_share_a_plan(device, monkeypatch):
    x = torch.ones(8, dtype=torch.float64, device=device)
    assert axpy(x, x * 0, 0.1).tolist() == [0.1] * 8
    assert axpy(x.long(), x.long(), 2**40).tolist() == [2**40 + 1] * 8
    monkeypatch.setattr(Planning, "plan_or_raise", None)
    assert axpy(x, x, 0.25).tolist() == [1.25] * 8


def test_several_outputs_and_out_arguments(device):
    x, y = torch.arange(6, device=device), torch.tensor(4, device=device)
    torch.testing.assert_close(ratio_and_order(x, y), (x / y, x < y))
    given = torch.zeros(12, dtype=torch.int32, device=device)[::2]
    ratio, order = ratio_and_order(x, y, out1=given)
    assert order is given and given._version > 0
    torch.testing.assert_close((ratio, order), (x / y, (x < y).int()))
    assert axpy(x, x, 2, out0=x) is x and x.tolist() == [0, 3, 6, 9, 12, 15]


@pytest.mark.parametrize(
    "method, expected",
    [
        ((0, "DEFAULT"), torch.bool),
        ((0, 1, "NO_OPMATH"), torch.float32),
        ((0, "BOOL_TO_LONG"), torch.int64),
        ((0, torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.INT_TO_FLOAT), torch.float32),
    ],
)
def test_kinds_of_promotion(device, method, expected):
    function = pointwise_dynamic(first, is_tensor=[True, False], promotion_methods=[method])
    assert function(torch.ones(3, dtype=torch.bool, device=device), 2.5).dtype is expected


def test_the_maths_library_and_typed_numbers(device):
    @pointwise_dynamic(is_tensor=[True, False], dtypes=[None, float], promotion_methods=[(0, "DEFAULT")])
    @triton.jit
    def erf_power(x, exponent):
        return tl_extra_shim.pow(erf(x.to(tl.float32)), exponent)

    x = torch.rand(16, device=device, requires_grad=True)
    result = erf_power(x, 3)
    torch.testing.assert_close(result, x.erf() ** 3)
    assert not result.requires_grad


def test_stays_out_of_the_library(device):
    before = len(DECLARATIONS), flag_gems.all_registered_keys()
    pointwise_dynamic(first, promotion_methods=[(0, "DEFAULT")])(*torch.ones(2, 4, device=device))
    assert (len(DECLARATIONS), flag_gems.all_registered_keys()) == before


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(promotion_methods=None), "one entry for each output"),
        (dict(num_outputs=2), "one entry for each output"),
        (dict(promotion_methods=[(0, "WIDEST")]), "unknown promotion 'WIDEST'"),
        (dict(promotion_methods=[(0, 2, "DEFAULT")]), "positions from 0 to 1"),
        (dict(promotion_methods=(0, 1, "DEFAULT")), "positions and a kind"),
        (dict(is_tensor=[True]), "is_tensor counts 1 inputs, but first has 2"),
        (dict(is_tensor=[False, False]), "at least one tensor"),
        (dict(is_tensor=[True, False], dtypes=[None, str]), "float, int or bool"),
    ],
)
def test_a_wrong_declaration_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        pointwise_dynamic(first, **{"promotion_methods": [(0, "DEFAULT")], **options})


def test_a_wrong_call_is_explained(device):
    x = torch.ones(4, device=device)
    for error, message, call in [
        (TypeError, "above @triton.jit", lambda: pointwise_dynamic(len, promotion_methods=[(0, "DEFAULT")])),
        (TypeError, r"takes \(Tensor, Tensor, number\), not \(Tensor, int, int\)", lambda: axpy(x, 1, 2)),
        (TypeError, "not 'out1'", lambda: axpy(x, x, 2, out1=x)),
        (RuntimeError, "shapes do not broadcast", lambda: axpy(x, x[:3], 2)),
        (RuntimeError, r"an output has shape \[3\]", lambda: axpy(x, x, 2, out0=x.new_ones(3))),
        (RuntimeError, "overlap", lambda: axpy(x[1:], x[1:], 2, out0=x[:3])),
        (ValueError, f"runs on {device} tensors", lambda: axpy(x.to("meta"), x.to("meta"), 2)),
    ]:
        with pytest.raises(error, match=message):
            call()
