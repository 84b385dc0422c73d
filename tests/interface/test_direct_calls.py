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


def image(x):
    return x.view(2, 2, 3, 2)


def ctc(function, x):
    return function(x.view(6, 1, 4).log_softmax(2), x.new_tensor([[1, 2]]).long(), [6], [2], reduction="sum")


# The call in FlagGems' style, and in PyTorch's.
CONVENTIONS = {
    "addcdiv": (lambda f, x: f(x, x, x + 9, 0.5), lambda x: x.addcdiv(x, x + 9, value=0.5)),
    "aminmax": (lambda f, x: f(x, None, False), lambda x: x.aminmax()),
    "argmin": (lambda f, x: f(inp=x, dim=0, dtype=None), lambda x: x.argmin(0)),
    "div_mode": (lambda f, x: f(x, 0.3, "floor"), lambda x: x.div(0.3, rounding_mode="floor")),
    "vector_norm": (lambda f, x: f(x, 1, [1], True, torch.float64), lambda x: x.double().abs().sum(1, True)),
    "clamp": (lambda f, x: f(x, maxi=0.5), lambda x: x.clamp(max=0.5)),
    "cumsum": (lambda f, x: f(x), lambda x: x.cumsum(1)),
    "dropout": (lambda f, x: f(x, 0.0)[0], lambda x: x),
    "nonzero": (lambda f, x: f(x > 0, as_tuple=True), lambda x: torch.where(x > 0)),
    "soft_margin_loss": (lambda f, x: f(x, x, "sum"), lambda x: F.soft_margin_loss(x, x, reduction="sum")),
    "softmax": (lambda f, x: f(x, 1, dtype=torch.float64), lambda x: x.double().softmax(1)),
    "tril_out": (lambda f, x: f(x, 1), lambda x: x.tril(1)),
    "zero_out": (lambda f, x: (f(y := x.clone()), y), lambda x: (x * 0, x * 0)),
    "scatter_reduce_out": (
        lambda f, x: f(x, 0, (x > 0).long(), x, "amax", x.clone()),
        lambda x: x.scatter_reduce(0, (x > 0).long(), x, "amax"),
    ),
    "_conv_depthwise2d": (
        lambda f, x: f(image(x), image(x)[:, :1], [3, 2], bias=None, stride=1, padding=1, dilation=1),
        lambda x: F.conv2d(image(x), image(x)[:, :1], padding=1, groups=2),
    ),
    "_resize_output": (lambda f, x: f(x.t(), [5], x.device), lambda x: x.t().flatten()[:5]),
    "_resize_output_": (lambda f, x: f(flag_gems.neg(x), [2, 3], x.device), lambda x: -x[0].view(2, 3)),
    "_functional_assert_async": (
        lambda f, x: f(x[0, 0] < 99, "too large", flag_gems._make_dep_token().fill_(1)),
        lambda x: x.new_ones(()),
    ),
    "_batch_norm_no_update": (
        lambda f, x: f(x, x[0], x[1], x[2], x[3].abs(), 0.1, 0.5)[0],
        lambda x: (x - x[2]) * (x[3].abs() + 0.5).rsqrt() * x[0] + x[1],
    ),
    # These names select other ops than aten's of the same name.
    "cauchy": (lambda f, x: f(x).shape, lambda x: x.shape),
    "cdist": (lambda f, x: f(x, x + 1), lambda x: torch.cdist(x, x + 1)),
    "ctc_loss": (ctc, lambda x: ctc(F.ctc_loss, x)),
    "grid_sample": (
        lambda f, x: f(image(x), image(x), padding_mode="border", align_corners=True),
        lambda x: F.grid_sample(image(x), image(x), "bilinear", "border", True),
    ),
    "copy": (lambda f, x: f(x, x + 1), lambda x: x + 1),
    "uniform": (lambda f, x: (f(y := x.clone(), from_=2, to=2), y)[1], lambda x: x * 0 + 2),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_flaggems_conventions(name, device):
    x = torch.randn(4, 6, device=device)
    before, (theirs, torchs) = x.clone(), CONVENTIONS[name]
    with torch.backends.cudnn.flags(allow_tf32=False):
        torch.testing.assert_close(theirs(getattr(flag_gems, name), x), torchs(before), atol=1e-4, rtol=1e-4)
    assert torch.equal(x, before) and counts("triton")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: flag_gems.abs(x, x),
        lambda x: flag_gems.clamp(x, 0, mini=1),
        lambda x: flag_gems.cumsum(x, 0, 6),
        lambda x: flag_gems.sum(x, no_such_keyword=1),
    ],
)
def test_a_call_that_fits_no_convention_raises(call, device):
    with pytest.raises(TypeError):
        call(torch.ones(2, 3, device=device))


def test_an_op_that_aten_computes_on_the_host(device):
    x = torch.randn(32, device=device)
    expected = [each.to(device) for each in torch.choose_qparams_optimized(x.cpu(), 32, 10, 0.1, 4)]
    torch.testing.assert_close(flag_gems.choose_qparams_optimized(x, 32, 10, 0.1, 4), expected)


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
