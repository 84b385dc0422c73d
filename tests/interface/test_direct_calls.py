"""FlagGems' names: each is a direct call, or an error that says what to use."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.runtime.dispatch.left_out import ADVICE

NAMES = re.findall(r"^\w+", Path(__file__).with_name("flaggems_names.txt").read_text(), re.M)


def counts(where):
    return {key: getattr(each, where) for key, each in flag_gems.stats().items() if getattr(each, where)}


def test_each_name_is_there_or_says_what_to_use():
    assert not [name for name in NAMES if name not in ADVICE and not callable(getattr(flag_gems, name, None))]
    assert not [name for name in NAMES if name not in ADVICE and not hasattr(flag_gems.ops, name)]
    for name in ADVICE:
        for module in (flag_gems, flag_gems.ops, flag_gems.fused):
            with pytest.raises(AttributeError, match="leaves it out. Use "):
                getattr(module, name)


@pytest.mark.parametrize("name", ["no_such_op", "save", "manual_seed", "Tensor", "len", "__wrapped__"])
def test_other_names_are_no_calls(name):
    assert not hasattr(flag_gems, name) and not hasattr(flag_gems.ops, name)


COMPOSITES = {
    "conv2d": lambda m, x: (m or F).conv2d(x, x[:, :, :3, :3], padding=1),
    "linear": lambda m, x: (m or F).linear(x, x[0, 0], x[0, 0, :, 0]),
    "outer": lambda m, x: (m or torch).outer(x[0, 0, 0], x[0, 0, 1]),
    "argsort": lambda m, x: (m or torch).argsort(x, dim=-1, descending=True),
    "pad": lambda m, x: (m or F).pad(x, (1, 2), value=3.0),
    "hstack": lambda m, x: (m or torch).hstack([x, x]),
    "block_diag": lambda m, x: (m or torch).block_diag(x[0, 0], x[1, 1]),
    "select_scatter": lambda m, x: (m or torch).select_scatter(x, x[0], 0, 1),
    "isclose": lambda m, x: (m or torch).isclose(x, x.flip(0), atol=0.5),
    "multiply": lambda m, x: (m or torch).multiply(x, 2.5),
    "zeros": lambda m, x: m.zeros(2, 3) if m else x.new_zeros(2, 3),
    "full_like": lambda m, x: (m or torch).full_like(x, 7),
    "arange_start": lambda m, x: m.arange_start(2, 9) if m else torch.arange(2, 9, device=x.device),
    "instance_norm": lambda m, x: m.instance_norm(x, x[0, :, 0, 0]) if m else F.instance_norm(x, weight=x[0, :, 0, 0]),
    "arcsinh_out": lambda m, x: m.arcsinh_out(x, torch.empty_like(x)) if m else x.asinh(),
    "special_expit": lambda m, x: m.special_expit(input=x) if m else x.sigmoid(),
    "xor_scalar": lambda m, x: m.xor_scalar(x.int(), 5) if m else x.int() ^ 5,
    "softmin": lambda m, x: (m or F).softmin(x, -1),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_runs_its_decomposition_on_our_kernels(name, mode, device):
    x = torch.randn(2, 3, 5, 6, device=device)
    with mode(), torch.backends.cudnn.flags(allow_tf32=False):
        torch.testing.assert_close(COMPOSITES[name](flag_gems, x), COMPOSITES[name](None, x), atol=1e-4, rtol=1e-4)
    assert counts("triton") and not counts("stock")
    assert not flag_gems.all_registered_keys()


def test_gradients_of_a_composite(device):
    x, w, b = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 4), (5, 4), (5,)))
    grad = torch.randn(2, 3, 5, device=device)
    expected = torch.autograd.grad(F.linear(x, w, b), (x, w, b), grad)
    torch.testing.assert_close(torch.autograd.grad(flag_gems.linear(x, w, b), (x, w, b), grad), expected)
    torch.testing.assert_close(flag_gems.linear_backward(x, grad, w, [True] * 3), expected)


@pytest.mark.parametrize("dims", [2, 3])
def test_max_pool_backward_takes_the_indices_third(dims, device):
    x = torch.randn(1, 2, *[4] * dims, device=device, requires_grad=True)
    y, indices = getattr(F, f"max_pool{dims}d")(x, 2, return_indices=True)
    result = getattr(flag_gems, f"max_pool{dims}d_backward")(y.detach(), x.detach(), indices, 2)
    torch.testing.assert_close(result, torch.autograd.grad(y, x, y.detach())[0])


def test_a_name_without_a_kernel_is_stock_and_no_op(device, tmp_path):
    x = torch.randn(3, 3, device=device)
    flag_gems.setup_flaggems_logging(tmp_path / "log")
    try:
        torch.testing.assert_close(flag_gems.linalg_det(x), torch.linalg.det(x))
        assert flag_gems.transpose(x, 0, 1).data_ptr() == x.data_ptr()
    finally:
        flag_gems.setup_flaggems_logging(record=False)
    assert counts("stock") == {"_linalg_det": 1, "transpose": 1} and not counts("triton")
    assert "STOCK TRANSPOSE" in (tmp_path / "log").read_text()
    with flag_gems.use_gems():
        assert not {"linalg_det", "det", "transpose", "linear"} & set(flag_gems.all_registered_ops())
