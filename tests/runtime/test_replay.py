"""What plans are cached under, and what is checked on every call. CI runs this with each launcher."""

import contextlib
import warnings

import pytest
import torch
import triton
import triton.language as tl

import flag_gems
from flag_gems.runtime import declare
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declines import NotOurs, Unsupported
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.dispatch.registry import REGISTRY, Implementation, split_key
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.planner import Planning


@contextlib.contextmanager
def planned_by(key, planner):
    REGISTRY.add(*split_key(key), Implementation("test", planner))
    try:
        yield
    finally:
        REGISTRY.remove(*split_key(key), "test")


@contextlib.contextmanager
def replaced_by(key, planner):
    generic = REGISTRY.implementations(*split_key(key))[0]
    REGISTRY.add(*split_key(key), Implementation(generic.name, planner))
    try:
        yield
    finally:
        REGISTRY.add(*split_key(key), generic)


def declining(key, kind):
    def decline(*args):
        raise kind("for the test")

    return replaced_by(key, decline)


@contextlib.contextmanager
def counting_plans(key):
    real, made = get_backend_state().planners(key)[0], []

    def planner(p, x, *rest):
        hash(x.shape)  # so that no template serves another shape
        if all(type(size) is int for size in x.shape):  # and not symbols
            made.append(x)
        return real(p, x, *rest)

    with planned_by(key, planner), flag_gems.only_enable(include=[key], policy="strict"):
        yield made


def test_one_plan_serves_every_value_of_a_number(device):
    x = torch.arange(4, device=device)
    with counting_plans("mul.Tensor") as made:
        results = [(x * number).tolist() for number in (1, 16, 5, 2**40)]
    assert results == [[0, number, 2 * number, 3 * number] for number in (1, 16, 5, 2**40)]
    assert len(made) == 1


def test_a_float_keeps_its_precision(device):
    with flag_gems.enable(policy="strict"):
        assert (torch.ones(1, dtype=torch.float64, device=device) * 0.1).item() == 0.1


def test_a_number_promotes_unlike_a_tensor(device):
    x = torch.ones(2, dtype=torch.int8, device=device)
    with flag_gems.enable(policy="strict"):
        for _ in range(2):
            assert (x + 2.5).dtype == torch.float32
            assert (x + torch.tensor(2.5, dtype=torch.float64)).dtype == torch.float64
        assert [(x * torch.tensor(n)).tolist() for n in (2, 3)] == [[2, 2], [3, 3]]


def test_a_plan_that_depends_on_a_value_is_guarded(device):
    x = torch.tensor([2.0, 4.0], device=device)
    with flag_gems.enable(policy="strict"):
        for exponent in (2, 3, 2, 0.5, 1.5, 2.5, -1):
            assert x.pow(exponent).tolist() == pytest.approx([2**exponent, 4**exponent])


def test_range_checks_run_on_every_call(device):
    x = torch.zeros(2, dtype=torch.int8, device=device)
    with flag_gems.enable(policy="strict"):
        x.fill_(5)
        with pytest.raises(RuntimeError, match="overflow"):
            x.fill_(300)
        assert x.fill_(7).tolist() == [7, 7]


def test_a_plan_follows_the_default_dtype(device):
    x = torch.ones(2, dtype=torch.int32, device=device)
    with flag_gems.enable(policy="strict"):
        assert (x * 0.5).dtype == torch.float32
        torch.set_default_dtype(torch.float64)
        try:
            assert (x * 0.5).dtype == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)


def test_overlap_is_checked_on_every_call(device):
    x, y = torch.ones(32, device=device), torch.ones(16, device=device)
    with flag_gems.enable(policy="strict"):
        x[:16].add_(y)
        x[:16].add_(x[:16])
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            x[:16].add_(x[8:24])
    assert x.tolist() == [4] * 16 + [1] * 16
    assert flag_gems.stats()["add_.Tensor"].reasons == {"operands overlap": 1}


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="this PyTorch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_dimension_names_are_never_dropped(device):
    x = torch.ones(2, 3, device=device)
    named = x.refine_names("N", "C")
    with flag_gems.enable(policy="triton"):
        assert x.neg().names == (None, None)
        if get_overrides().launcher.name == "native":
            assert named.neg().names == ("N", "C") and named.sum(0).names == ("C",)
        else:  # PyTorch passes no named tensor to a Python kernel
            with pytest.raises(RuntimeError, match="Named tensors are currently unsupported"):
                named.neg()


def test_alignment_is_in_the_key(device):
    x = torch.arange(4100.0, device=device)
    with flag_gems.enable(policy="strict"):
        assert [x[start : start + 4096].neg()[-1].item() for start in (0, 1, 4)] == [-4095, -4096, -4099]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
@pytest.mark.parametrize(
    "key, function",
    [
        ("add.Tensor", lambda x: x + 2.5),
        ("mul.Tensor", lambda x: x * 70000.0),
        ("remainder.Tensor", lambda x: torch.ops.aten.remainder.Scalar(x, 2.5)),
    ],
)
def test_a_declined_call_keeps_its_numbers(device, dtype, key, function):
    x = torch.tensor([0.5, 3], device=device).to(dtype)
    expected = function(x)
    with declining(key, Unsupported), flag_gems.only_enable(include=[key]):
        result = function(x)
    assert flag_gems.stats()[key].reasons == {"for the test": 1}
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_strict_raises_only_for_unsupported_outermost_calls(device):
    x = torch.ones(2, device=device)
    z = x.to(torch.complex64)
    with flag_gems.enable(policy="strict"):
        with pytest.raises(NotImplementedError, match=r"neg \(dtype complex64\).*strict"):
            z.neg()
        with pytest.raises(RuntimeError, match="must match the size"):
            x + torch.ones(3, device=device)
        assert x.cpu().tolist() == [1, 1]
    with declining("clone", NotOurs), declining("copy_", Unsupported), flag_gems.enable(policy="strict"):
        copied = x.expand(2, 2).clone()  # stock's clone calls copy_
    assert flag_gems.stats()["copy_"].reasons["for the test"] == 1 and copied.tolist() == [[1, 1]] * 2


def test_routing_applies_under_the_default_policy_only(device):
    real = get_backend_state().planners("neg")[0]
    x = torch.ones(2, device=device)
    with planned_by("neg", lambda p, x: p.prefer_stock("stock is faster") or real(p, x)):
        for policy in ("fastest", "triton", "fastest", "strict"):
            with flag_gems.only_enable(include=["neg"], policy=policy):
                assert x.neg().tolist() == [-1, -1]
    assert (flag_gems.stats()["neg"].triton, flag_gems.stats()["neg"].reasons) == (2, {"stock is faster": 2})


@triton.jit
def gems_broken(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 0)


def test_a_kernel_that_fails_falls_back_with_one_warning(device, monkeypatch):
    def planner(p, x):
        p.launch(gems_broken, 1, p.output(x.shape, x.dtype), *([3] if device != "cpu" else []))

    monkeypatch.setattr(notices, "_given", set())
    inputs = [torch.ones(n, device=device) for n in (2, 2, 3)]
    with (
        replaced_by("neg_", planner),
        flag_gems.only_enable(include=["neg_"]),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        assert [x.neg_()[0].item() for x in inputs] == [-1] * 3
    assert [each.category for each in caught] == [notices.KernelFailureWarning]
    assert flag_gems.stats()["neg_"].stock == 3


def test_the_cache_is_bounded(device):
    shapes = [torch.empty(0, n, device=device) for n in range(34000)]
    with counting_plans("neg") as made:
        for x in (shapes[0], *shapes):
            x.neg()
        assert len(made) == len(shapes)
        shapes[-1].neg(), shapes[0].neg()
        assert len(made) == len(shapes) + 1


def test_gradients_and_versions(device):
    x = torch.tensor([0.5, 2.0], device=device, dtype=torch.float64, requires_grad=True)
    with flag_gems.enable(policy="strict"):
        assert torch.autograd.gradgradcheck(lambda x: (x * x).tanh().sum(), (x,))
        y = x.exp()
        y.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_direct_calls_need_no_enable_and_have_gradients(device):
    a, b = torch.randn(3, 4, device=device, requires_grad=True), torch.randn(4, 5, device=device)
    result = flag_gems.softmax(flag_gems.mm(a, b), -1)
    assert {key: each.triton for key, each in flag_gems.stats().items()} == {"mm": 1, "_softmax": 1}
    expected = (a @ b).softmax(-1)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each[:, 0].sum(), a) for each in (result, expected)))
    assert flag_gems.sum_dim(b, [0]).shape == (5,) and flag_gems.ops.true_divide(b, 2).shape == (4, 5)
    assert flag_gems.add(b.to(torch.complex64), 2.5).dtype == torch.complex64
    assert not hasattr(flag_gems, "no_such_op")


@pytest.mark.parametrize(
    "key, why",
    [
        ("square", "decomposition"),
        ("linear", "decomposition"),
        ("t", "view"),
        ("nope", "not an operator"),
        ("neg", "already"),
    ],
)
def test_what_cannot_be_declared(key, why):
    with pytest.raises(ValueError, match=why):
        declare.op(key)(lambda p: None)


def test_torch_compile(device):
    def function(x):
        y = (x * 2).sin()
        torch._dynamo.graph_break()
        return y @ y.t()

    x = torch.randn(4, 8, device=device)
    expected = function(x)
    with flag_gems.enable(policy="triton"):
        result = torch.compile(function, backend="aot_eager" if device == "cpu" else "inductor")(x)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    assert any(each.triton for key, each in flag_gems.stats().items() if key.startswith("mm"))


@triton.jit
def gems_store(out, value, BLOCK: tl.constexpr = 2):
    tl.store(out + tl.arange(0, BLOCK), value)


@pytest.mark.parametrize(
    "args, kwargs, message",
    [
        ((3, 2, 1), {}, "takes 3 arguments, but 4 were given"),
        ((3,), {"value": 3}, "'value' both by position and by name"),
        ((), {"valeu": 3}, "missing the arguments: value. These keywords match no parameter: valeu"),
        ((), {"value": 3, "BLOKC": 2}, "no parameter or option 'BLOKC'"),
    ],
)
def test_a_launch_is_checked_against_the_kernels_signature(device, args, kwargs, message):
    def planner(p, x):
        out = p.output(x.shape, x.dtype)
        p.launch(gems_store, 1, value=3, out=out)
        p.launch(gems_store, 1, out, *args, **kwargs)

    planning = Planning("neg", get_backend_state())
    with planned_by("neg", planner), pytest.raises(TypeError, match=message):
        planning.plan_or_raise(describe(planning.schema, [torch.ones(2, device=device)], device))
