import pytest

import flag_gems
from flag_gems.runtime.backend import BackendState, get_backend_state
from flag_gems.runtime.devices.probes import visible
from flag_gems.runtime.dispatch.registry import REGISTRY
from flag_gems.runtime.observe.notices import GemsWarning

pytestmark = pytest.mark.filterwarnings("error::flag_gems.runtime.observe.notices.GemsWarning")


def test_there_is_one_state():
    state = get_backend_state()
    assert state is flag_gems.runtime.backend.get_backend_state()
    assert (state.vendor_name, state.device_name) == (flag_gems.vendor_name, flag_gems.device)
    assert flag_gems.runtime.device.vendor.name == flag_gems.vendor_name.upper()


@pytest.mark.parametrize("variable", ["GEMS_VENDOR", "FLAGGEMS_VENDOR", "GEMS_BACKEND", "FLAGGEMS_BACKEND"])
def test_each_variable_forces_the_vendor(variable):
    state = BackendState({variable: " NVIDIA "})
    assert (state.vendor_name, state.device_name, state.vendor_source) == ("nvidia", "cuda", variable)


def test_the_first_variable_wins():
    assert BackendState({"GEMS_BACKEND": "nvidia", "GEMS_VENDOR": "interpreter"}).vendor_name == "interpreter"


def test_an_unknown_vendor_lists_the_known_ones():
    with pytest.raises(ValueError, match="GEMS_VENDOR='acme'.*interpreter, .*nvidia"):
        BackendState({"GEMS_VENDOR": "acme"})


@pytest.mark.parametrize(
    "vendor, text, arch",
    [
        *[("nvidia", text, "hopper") for text in ("sm_90", "90", "9.0", "hopper", "SM_90a", "9")],
        ("nvidia", "sm_100", "blackwell"),
        ("nvidia", "10.0", "blackwell"),
        ("nvidia", "8.6", "ampere"),
        ("nvidia", "sm_75", None),
        ("amd", "gfx942", "cdna3"),
        ("amd", "gfx942:sramecc+:xnack-", "cdna3"),
        ("interpreter", "gfx942", "cdna3"),
    ],
)
def test_arch_spellings(vendor, text, arch):
    assert BackendState({"GEMS_VENDOR": vendor, "ARCH": text}).arch == arch


@pytest.mark.parametrize("text", ["x86_64", "aarch64", "arm64", "amd64", "64", "386", "gfx942"])
def test_an_arch_that_is_not_this_vendors_is_ignored(text):
    with pytest.warns(GemsWarning, match=f"ignoring ARCH='{text}'"):
        state = BackendState({"GEMS_VENDOR": "nvidia", "ARCH": text})
    assert state.arch == BackendState({"GEMS_VENDOR": "nvidia"}).arch


def test_the_architectures_planner_comes_first():
    hopper, ampere = (BackendState({"GEMS_VENDOR": "nvidia", "ARCH": arch}) for arch in ("hopper", "ampere"))
    hopper.load()
    assert [each.name for each in REGISTRY.candidates("mm", "default", "nvidia", "hopper")] == ["hopper", "triton"]
    assert len(hopper.planners("mm")) == 2
    assert ampere.planners("mm") == hopper.planners("mm")[1:]


def test_the_first_launch_corrects_a_wrong_guess():
    state = BackendState({"GEMS_VENDOR": "nvidia"})
    state.arch_source, state._arch = "NVML", BackendState({"GEMS_VENDOR": "nvidia", "ARCH": "90"})._arch
    with pytest.warns(GemsWarning, match="sm_80"):
        state.confirm_arch("sm_80")
    assert state.arch == "ampere" and not state.tuning.routing


@pytest.mark.parametrize(
    "setting, targets", [(None, "ab"), ("", ""), ("1", "b"), ("1, 0", "ba"), ("0,7,1", "a"), ("-1", ""), ("GPU-2", "b")]
)
def test_visible_devices(setting, targets):
    assert "".join(target for _, target in visible([("GPU-1", "a"), ("GPU-2", "b")], setting)) == targets


def test_without_an_accelerator_import_is_light_and_enable_warns_once(python, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    code = """
        import sys, warnings, torch
        path = list(sys.path)
        import flag_gems
        assert sys.path == path and "triton" not in sys.modules and flag_gems.vendor_name is None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            flag_gems.enable()
            with flag_gems.use_gems(exclude=["mm"]):
                assert torch.ones(2).sum() == 2
        assert len(caught) == 1 and "no accelerator" in str(caught[0].message)
        assert not flag_gems.all_registered_keys() and not flag_gems.stats()
    """
    assert python(code, GEMS_VENDOR=None, CUDA_VISIBLE_DEVICES="", HOME=home).stdout == ""
    assert not list(home.iterdir())
