"""External kernels in the registry: behind an aten override, and in a slot."""

import pytest
import torch

import flag_gems
from flag_gems import KERNEL_REGISTRY, OpSlot
from flag_gems.extern import Decline
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.dispatch import scopes
from flag_gems.runtime.dispatch.overrides import get_overrides


@pytest.fixture
def register():
    added = []

    def register(op, variant, fn, **options):
        KERNEL_REGISTRY.register(op, variant, "mine", fn, **options)
        added.append((op, variant, "mine"))

    yield register
    for each in added:
        KERNEL_REGISTRY.unregister(*each)


def marked_sum(x, y, alpha):
    """Adds 100, so that a result shows who computed it."""
    if x.dtype is not torch.float32:
        raise Decline("not float32")
    return torch.add(torch.add(x, y, alpha=alpha), 100)  # its own op


def counts(row):
    entry = flag_gems.stats().get(row)
    return (entry.triton, entry.stock) if entry else (0, 0)


def test_registering_changes_nothing_until_it_is_preferred(register, device):
    x = torch.ones(4, device=device)
    stock = torch_private.dispatch_table("add.Tensor")
    with flag_gems.only_enable(include=["add", "mul"], policy="strict"):
        tables = [torch_private.dispatch_table(key) for key in ("add.Tensor", "mul.Tensor")]
        register("add", "Tensor", marked_sum)
        assert torch_private.dispatch_table("add.Tensor") == tables[0]
        assert KERNEL_REGISTRY.list_available("add", "Tensor")[-1] == "mine"
        assert (x + x).tolist() == KERNEL_REGISTRY.resolve("add", "Tensor", "auto")(x, x).tolist() == [2] * 4
        KERNEL_REGISTRY.prefer("add", "Tensor", "mine")
        assert torch.add(x, x, alpha=3).tolist() == [104] * 4
        assert KERNEL_REGISTRY.resolve("add", "Tensor", "auto")(x, 2).tolist() == [103] * 4
        assert flag_gems.add(x, x).tolist() == [2] * 4  # a direct call is always Triton's
        assert torch_private.dispatch_table("mul.Tensor") == tables[1]
        KERNEL_REGISTRY.prefer("add", "Tensor", None)
        assert (x + x).tolist() == [2] * 4 and torch_private.dispatch_table("add.Tensor") == tables[0]
        KERNEL_REGISTRY.prefer("add", "Tensor", "mine")
    assert (x + x).tolist() == [2] * 4 and torch_private.dispatch_table("add.Tensor") == stock
    with flag_gems.only_enable(include=["add"]):
        assert (x + x).tolist() == [102] * 4


def test_a_decline_goes_to_the_planner_and_then_to_stock(register, device):
    register("add", "Tensor", marked_sum)
    KERNEL_REGISTRY.prefer("add", "Tensor", "mine")
    whole, wave = torch.ones(4, device=device, dtype=torch.int32), torch.ones(4, device=device, dtype=torch.cfloat)
    with flag_gems.only_enable(include=["add"], policy="triton"):
        assert (whole + 2.5).tolist() == [3.5] * 4 and (wave + 1).tolist() == [2] * 4
    assert flag_gems.stats()["add.Tensor [mine]"].reasons == {"not float32": 2}
    assert counts("add.Tensor") == (1, 1)


def test_errors_pass_through_and_unregistering_restores(device):
    x = torch.ones(4, device=device)
    KERNEL_REGISTRY.register("neg", "default", "mine", lambda x: 1 / 0)
    with flag_gems.only_enable(include=["neg"]):
        KERNEL_REGISTRY.prefer("neg", "default", "mine")
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                x.neg()
        with pytest.warns(UserWarning, match="is replaced"):
            KERNEL_REGISTRY.register("neg", "default", "mine", torch.zeros_like)
        assert x.neg().tolist() == [0] * 4
        KERNEL_REGISTRY.unregister("neg", "default", "mine")
        assert x.neg().tolist() == [-1] * 4


@pytest.mark.parametrize("name", ["mine", "triton"])
def test_a_slot_on_an_aten_op_keeps_the_gradient(register, device, name):
    register("add", "Tensor", lambda x, y, alpha: x.detach() + alpha * y.detach())
    slot, x = OpSlot("add", "Tensor"), torch.ones(4, device=device, requires_grad=True)
    slot.bind(name)
    slot(x, x, alpha=2).sum().backward()
    assert x.grad.tolist() == [3] * 4
    assert counts("add.Tensor [mine]" if name == "mine" else "add.Tensor") == (1, 0)


def test_a_preference_may_change_under_an_observer(register, device):
    register("add", "Tensor", marked_sum)
    x, table = torch.ones(4, device=device), torch_private.dispatch_table("add.Tensor")
    seen = []

    def observer(key, arguments, is_direct, run):
        seen.append(key)
        return run()

    with flag_gems.only_enable(include=["add"]):
        scopes.observe(observer)
        try:
            KERNEL_REGISTRY.prefer("add", "Tensor", "mine")
            assert (x + x).tolist() == [102] * 4 and "add.Tensor" in seen
        finally:
            scopes.observe(observer, False)
    assert torch_private.dispatch_table("add.Tensor") == table


def test_an_op_of_our_own_can_be_replaced(register, device):
    x = torch.ones(2, 8, device=device)
    usual = flag_gems.swiglu(x)
    register("flag_gems::packed_gated", "default", lambda x, activation: x.new_zeros(2, 4))
    KERNEL_REGISTRY.prefer("flag_gems::packed_gated", "default", "mine")
    assert not flag_gems.swiglu(x).any()
    KERNEL_REGISTRY.prefer("flag_gems::packed_gated", "default", None)
    assert torch.equal(flag_gems.swiglu(x), usual)


def test_a_slot_falls_back_to_what_auto_gave(register, device):
    def only_one_row(A, B):
        if len(A) > 1:
            raise Decline("several rows")
        return torch.zeros_like(A)

    usual, x = KERNEL_REGISTRY.resolve("swiglu", "standard", "auto"), torch.ones(2, 8, device=device)
    register("swiglu", "standard", only_one_row, external=True, devices=device)
    assert KERNEL_REGISTRY.resolve("swiglu", "standard", "auto") is usual
    KERNEL_REGISTRY.prefer("swiglu", "standard", "mine")
    kernel = KERNEL_REGISTRY.resolve("swiglu", "standard", "auto")
    assert not kernel(x[:1], x[:1]).any() and torch.equal(kernel(x, B=x), usual(x, x))
    assert not torch.compile(lambda x: kernel(x, x) * 2, backend="eager")(x[:1]).any()
    assert counts("swiglu.standard [mine]") == (2, 1)
    register("novel", "standard", only_one_row, external=True)
    assert KERNEL_REGISTRY.resolve("novel", "standard", "auto") is None
    with pytest.raises(NotImplementedError, match="several rows.*no other kernel"):
        KERNEL_REGISTRY.resolve("novel", "standard", "mine")(x, x)


def test_a_preference_is_checked(register):
    register("add", "Tensor", marked_sum, archs="rubin")
    with pytest.raises(RuntimeError, match="needs the architecture rubin"):
        KERNEL_REGISTRY.prefer("add", "Tensor", "mine")
    with pytest.raises(KeyError, match="no kernel called 'typo'"):
        KERNEL_REGISTRY.prefer("add", "Tensor", "typo")
    with pytest.raises(ValueError, match="None restores"):
        KERNEL_REGISTRY.prefer("add", "Tensor", "eager")
    register("linalg_qr", "default", print)
    with pytest.warns(UserWarning, match="only an OpSlot"):
        KERNEL_REGISTRY.prefer("linalg_qr", "default", "mine")


def test_the_stock_kernel_can_be_had_while_it_is_overridden(device):
    x = torch.ones(4, device=device)
    with flag_gems.only_enable(include=["floor"]):
        assert get_overrides().stock_kernel("floor")(x / 2).tolist() == [0] * 4
        assert counts("floor") == (0, 0)
        x.floor()
    assert counts("floor") == (1, 0)
