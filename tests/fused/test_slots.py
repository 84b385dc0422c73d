"""`KERNEL_REGISTRY` and `OpSlot`."""

import warnings

import pytest
import torch

import flag_gems
from flag_gems import KERNEL_REGISTRY, OpSlot
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.devices.detection import Arch
from flag_gems.runtime.dispatch.registry import REGISTRY


@pytest.fixture
def registered(device):
    KERNEL_REGISTRY.register("double", "standard", "here", abs, devices=device)
    KERNEL_REGISTRY.register("double", "standard", "anywhere", lambda x: 2 * x)
    KERNEL_REGISTRY.register("double", "standard", "elsewhere", print, devices=["npu", "mlu"])
    KERNEL_REGISTRY.register("double", "standard", "future", print, archs="rubin")
    yield
    for each in REGISTRY.implementations("double", "standard"):
        KERNEL_REGISTRY.unregister("double", "standard", each.name)


def test_resolution(registered):
    assert KERNEL_REGISTRY.resolve("double", "standard", "eager") is None
    assert KERNEL_REGISTRY.resolve("double", "standard", "anywhere")(4) == 8
    assert KERNEL_REGISTRY.resolve("double", "standard", "auto") is abs
    assert KERNEL_REGISTRY.list_available("double", "standard") == ["here", "anywhere"]
    for name in ("here", "anywhere"):
        KERNEL_REGISTRY.unregister("double", "standard", name)
    assert KERNEL_REGISTRY.resolve("double", "standard", "auto") is None


@pytest.mark.parametrize(
    "variant, name, error, message",
    [
        ("standard", "typo", KeyError, "no kernel called 'typo'. Choose from: 'here', 'anywhere', 'auto', 'eager'"),
        ("standard", "elsewhere", RuntimeError, "needs the device mlu or npu.*Choose from: 'here'"),
        ("standard", "future", RuntimeError, "needs the architecture rubin"),
        ("odd", "auto", KeyError, "its variants are 'standard'"),
    ],
)
def test_errors_list_the_choices(registered, variant, name, error, message):
    with pytest.raises(error, match=message):
        KERNEL_REGISTRY.resolve("double", variant, name)


def test_registration_is_checked(registered):
    with pytest.warns(UserWarning, match="is replaced"):
        KERNEL_REGISTRY.register("double", "standard", "here", print)
    with pytest.raises(ValueError, match="reserved"):
        KERNEL_REGISTRY.register("double", "standard", "eager", print)
    with pytest.raises(ValueError, match="planners"):
        KERNEL_REGISTRY.register("add", "Tensor", "triton", torch.add)


def test_spellings_of_devices_and_architectures(registered, device, monkeypatch):
    state = get_backend_state()
    monkeypatch.setattr(state, "_arch", Arch("ampere", state.vendor))
    monkeypatch.setattr(state, "arch_source", "ARCH")
    monkeypatch.setenv("ARCH", "sm_86")
    usable = [dict(devices=each) for each in (None, flag_gems.DeviceType(device), [torch.device(device)])]
    usable += [dict(archs=each) for each in ("Ampere", "sm_86", [90, 86])]
    for number, limits in enumerate(usable):
        KERNEL_REGISTRY.register("double", "standard", str(number), abs, **limits)
        assert KERNEL_REGISTRY.resolve("double", "standard", str(number)) is abs
    KERNEL_REGISTRY.register("double", "standard", "ada", abs, archs=89)
    with pytest.raises(RuntimeError, match="needs the architecture sm_89"):
        KERNEL_REGISTRY.resolve("double", "standard", "ada")


def test_slot(registered, monkeypatch):
    slot = OpSlot("double", "standard")
    assert not slot.use_non_eager_impl and slot.bound_kernel() is None
    with pytest.raises(RuntimeError, match="unbound"):
        slot(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        slot.bind("here")
        slot.bind("here")
        with pytest.raises(KeyError):
            slot.bind("typo")
        assert slot.use_non_eager_impl and slot(-3) == 3 and slot.bound_kernel() is abs
        assert repr(slot) == "OpSlot('double', 'standard', bound to 'here' (abs))"
        with monkeypatch.context() as patch:
            patch.setenv("RANK", "1")
            slot.bind("anywhere")
    with pytest.warns(UserWarning, match="every model that shares"):
        slot.bind("eager")
    assert not slot.use_non_eager_impl


def test_built_in_kernels(device):
    x, slot = torch.randn(3, 8, device=device), OpSlot("rms_norm", "standard")
    slot.bind("auto")
    torch.testing.assert_close(slot(x, x[0], 1e-6), torch.nn.functional.rms_norm(x, [8], x[0], 1e-6))
    torch.testing.assert_close(KERNEL_REGISTRY.resolve("add", "Tensor", "auto")(x, x), x + x)
    assert {"flag_gems::norm", "add.Tensor"} <= set(flag_gems.stats())
