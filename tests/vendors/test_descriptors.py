"""The built-in vendors, and telling them apart on machines that are made up for it."""

import ctypes
import dataclasses
import importlib.util
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import flag_gems
from flag_gems.runtime import backend
from flag_gems.runtime.adapters import torch_private, triton_private
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.devices import driver, probes, stack
from flag_gems.runtime.dispatch import selection
from flag_gems.runtime.vendor import Vendor, known_vendors

pytestmark = pytest.mark.filterwarnings("error::flag_gems.runtime.observe.notices.GemsWarning")

# FlagGems' table, and Intel: the device, the dispatch key, and the dtypes that are missing.
TABLE = """
    aipu aipu PrivateUse1 fp64 bf16 int64; amd cuda CUDA; arm cpu CPU; ascend npu PrivateUse1 fp64;
    cambricon mlu PrivateUse1 fp64; enflame gcu PrivateUse1 fp64 int64; hygon cuda CUDA; iluvatar cuda CUDA fp64;
    kunlunxin cuda CUDA fp64; metax cuda CUDA; mthreads musa MUSA fp64; nvidia cuda CUDA;
    spacemit cpu CPU fp64 bf16 int64; sunrise ptpu PrivateUse1 fp64 bf16 int64; thead cuda CUDA;
    tsingmicro txda PrivateUse1 fp64 int64; intel xpu XPU fp64; interpreter cpu CPU
"""
BUILT_IN = {each.vendor_name: each for each in flag_gems.get_vendor_infos() if each.package.startswith("flag_gems.")}


def test_every_vendor_is_listed():
    def row(vendor):
        missing = [name for name in ("fp64", "bf16", "int64") if not getattr(vendor, f"support_{name}")]
        return [vendor.name, vendor.device_name, vendor.dispatch_key, *missing]

    assert sorted(map(row, BUILT_IN.values())) == sorted(each.split() for each in TABLE.split(";"))


def test_the_docs_give_each_vendors_status():
    page = (Path(__file__).parents[2] / "docs/vendors.md").read_text()
    for name, vendor in BUILT_IN.items():
        assert re.search(rf"^\| `{name}` .*\| {vendor.status.partition(':')[0]}", page, re.MULTILINE), name


@pytest.mark.parametrize("name", [name for name, each in BUILT_IN.items() if each.unused_ops or each.only_ops])
def test_unused_ops_are_left_alone_unless_included(name, monkeypatch):
    backend.get_backend_state().load()
    monkeypatch.setattr(backend.get_backend_state(), "ask_device", lambda: None)
    monkeypatch.setattr(backend.get_backend_state(), "_arch", None)
    monkeypatch.setattr(backend.get_backend_state(), "vendor", vendor := BUILT_IN[name])
    used = selection.select(None, None)  # warns of a name that is no op's
    unused = selection.select(vendor.unused_on(None) or ["add"], None)
    assert used and unused and not used & unused
    assert selection.select("default", None) == selection.all_keys()


@pytest.mark.parametrize("fields", [{"name": "Acme"}, {"status": "works"}, {"unused_ops": "add"}])
def test_a_wrong_descriptor_is_refused(fields):
    with pytest.raises((ValueError, TypeError), match="Acme|status|unused_ops"):
        dataclasses.replace(Vendor("acme", "acme", "acme", "PrivateUse1"), **fields)


class Machine:
    """Begins as one with a CPU build of PyTorch and nothing else."""

    def __init__(self, monkeypatch, folder):
        self.patch, self.folder = monkeypatch, folder
        self.build(None)
        self.triton(3, 6)
        self.activated = []
        monkeypatch.setattr(triton_private, "activate_driver", lambda *named: self.activated.append(named))
        monkeypatch.setenv("PATH", str(folder))
        for variable in ("CUDA", "HIP", "ROCR"):
            monkeypatch.delenv(f"{variable}_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(sys.modules["flag_gems.vendors.amd.probe"], "NODES", folder / "kfd")
        monkeypatch.setattr(sys.modules["flag_gems.vendors.intel.probe"], "NODES", folder / "drm")
        self.nvml(None)
        triton, find_spec = types.SimpleNamespace(submodule_search_locations=[folder]), importlib.util.find_spec
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: triton if name == "triton" else find_spec(name))

    def build(self, kind):
        for each in ("cuda", "hip", "xpu"):
            self.patch.setattr(torch.version, each, "1.0" if each == kind else None)
        self.patch.setattr(torch.backends.cuda, "is_built", lambda: kind in ("cuda", "hip"))

    def triton(self, *release):
        self.patch.setattr(stack, "triton_release", lambda: release or None)

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def tool(self, name, status=0):
        self.write(name, f"#!/bin/sh\necho >> '{self.folder}/ran'\nexit {status}\n")
        (self.folder / name).chmod(0o755)

    def extra(self, name):
        self.write(f"language/extra/{name}/libdevice.py", "")

    def attribute(self, name):
        self.patch.setattr(torch, name, object(), raising=False)

    def kfd(self, *versions):
        for node, version in enumerate((0, *versions)):
            self.write(f"kfd/{node}/properties", f"simd_count 4\ngfx_target_version {version}\nunique_id {node}\n")

    def drm(self, vendor):
        self.write("drm/renderD128/device/vendor", f"{vendor}\n")

    def nvml(self, name):
        def fill(value):
            return lambda handle, buffer, size: setattr(buffer, "value", value)

        library = types.SimpleNamespace(
            nvmlInit_v2=lambda: 0 if name else 9,
            nvmlShutdown=int,
            nvmlDeviceGetCount_v2=lambda count: setattr(count._obj, "value", 1),
            nvmlDeviceGetHandleByIndex_v2=lambda index, handle: 0,
            nvmlDeviceGetUUID=fill(b"GPU-1"),
            nvmlDeviceGetName=fill(name),
            nvmlDeviceGetCudaComputeCapability=lambda handle, major, minor: setattr(major._obj, "value", 8),
        )
        self.patch.setattr(ctypes, "CDLL", lambda path: library)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    "parts, vendor, arch",
    [
        ({}, None, None),
        ({"build": "cuda"}, None, None),
        ({"build": "cuda", "nvml": b"NVIDIA A100"}, "nvidia", "ampere"),
        ({"build": "cuda", "nvml": b"A100-SXM4-40GB"}, "nvidia", "ampere"),
        ({"build": "cuda", "nvml": b"NVIDIA A100", "tool": "mx-smi"}, "nvidia", "ampere"),
        ({"build": "cuda", "nvml": b"NVIDIA A100", "attribute": "corex"}, "iluvatar", None),
        ({"build": "cuda", "nvml": b"PPU-ZW810", "tool": "ppu-smi"}, "thead", None),
        ({"build": "cuda", "tool": "mx-smi"}, "metax", None),
        ({"build": "cuda", "tool": "xpu-smi", "extra": "xpu"}, "kunlunxin", None),
        ({"build": "cuda", "tool": "xpu-smi", "drm": "0x8086"}, None, None),
        ({"build": "xpu", "tool": "xpu-smi", "drm": "0x8086"}, "intel", None),
        ({"build": "xpu", "drm": "0x10de"}, None, None),
        ({"build": "hip", "kfd": 90402, "tool": "rocm-smi"}, "amd", "cdna3"),
        ({"build": "hip", "kfd": 90500}, "amd", "cdna4"),
        ({"build": "hip", "kfd": 120001}, "amd", "rdna"),
        ({"build": "hip", "kfd": 90010}, "amd", None),
        ({"build": "hip", "kfd": 0, "tool": "rocm-smi"}, None, None),
        ({"build": "hip", "tool": "rocm-smi"}, "amd", None),
        ({"build": "hip", "kfd": 90402, "attribute": "__hcu_version__"}, "hygon", None),
        ({"build": "hip", "kfd": 90208, "tool": "hy-smi"}, "hygon", None),
        ({"kfd": 90402, "tool": "rocm-smi"}, None, None),
        ({"tool": "mx-smi"}, None, None),
        ({"tool": "npu-smi"}, None, None),
        ({"attribute": "npu"}, "ascend", None),
        ({"attribute": "mlu"}, "cambricon", None),
        ({"attribute": "gcu"}, "enflame", None),
        ({"attribute": "musa"}, "mthreads", None),
        ({"attribute": "ptpu"}, "sunrise", None),
        ({"attribute": "txda"}, "tsingmicro", None),
        ({"attribute": "aipu"}, "aipu", None),
        ({"tool": "aipu"}, "aipu", None),
        ({"extra": "cpu"}, None, None),
        ({"tool": "spacemit-tcm-smi"}, None, None),
        ({"tool": "spacemit-tcm-smi", "extra": "cpu"}, "spacemit", None),
    ],
    ids=str,
)
def test_detection(machine, parts, vendor, arch):
    for part, value in parts.items():
        getattr(machine, part)(value)
    state = BackendState({})
    assert (state.vendor_name, state.arch) == (vendor, arch)
    assert state.vendor_source != "NVML" or not (machine.folder / "ran").exists()


def test_a_tool_that_fails_or_hangs_finds_nothing(machine, monkeypatch):
    machine.build("cuda")
    machine.tool("mx-smi", status=1)
    machine.write("ppu-smi", "#!/bin/sh\nexec /bin/sleep 60\n")
    (machine.folder / "ppu-smi").chmod(0o755)
    monkeypatch.setattr(probes, "COMMAND_SECONDS", 0.3)
    assert BackendState({}).vendor is None


@pytest.mark.parametrize(
    "variables, arch",
    [
        ({"HIP": "1"}, "rdna"),
        ({"CUDA": "1"}, "rdna"),
        ({"ROCR": "1,0", "HIP": "1"}, "cdna3"),
        ({"ROCR": "GPU-0000000000000002"}, "rdna"),
        ({"HIP": ""}, None),
    ],
)
def test_amd_honours_visible_devices(machine, monkeypatch, variables, arch):
    machine.build("hip")
    machine.kfd(90402, 110000)
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert BackendState({}).arch == arch


def test_each_enflame_architecture_has_its_own_unused_ops():
    assert "gelu" in BUILT_IN["enflame"].unused_on("gcu300")
    assert BUILT_IN["enflame"].unused_on("gcu400") == ("to_copy", "copy_")


@pytest.mark.parametrize("vendor, calls", [("aipu", [()]), ("spacemit", [("spine_triton", "CPUDriver")]), ("arm", [])])
def test_a_driver_is_activated_when_its_vendor_is_chosen(machine, vendor, calls):
    BackendState({"GEMS_VENDOR": vendor})
    assert machine.activated == calls


def test_a_driver_that_is_missing_does_not_break_the_import():
    with pytest.warns(UserWarning, match="could not activate Triton's driver for spacemit.*spine_triton"):
        assert BackendState({"GEMS_VENDOR": "spacemit"}).vendor_name == "spacemit"


@pytest.mark.parametrize("release, arch", [((3, 5), None), ((3, 6), "hopper")])
def test_hopper_needs_triton_3_6(machine, release, arch):
    machine.triton(*release)
    assert BackendState({"GEMS_VENDOR": "nvidia", "ARCH": "sm_90"}).arch == arch


def test_the_ppu_sdk_comes_before_the_vendor_variables():
    assert BackendState({"PPU_SDK": "/sdk", "GEMS_VENDOR": "nvidia"}).vendor_name == "thead"


@pytest.mark.parametrize(
    "vendor, target, arch", [("metax", "9.0", None), ("hygon", "gfx942", None), ("enflame", "4.1", "gcu400")]
)
def test_a_device_gets_only_its_own_vendors_architectures(vendor, target, arch):
    state = BackendState({"GEMS_VENDOR": vendor})
    state.confirm_arch(target)
    assert state.arch == arch and state.layers == [f"flag_gems.vendors.{vendor}", "flag_gems.ops"]


def test_the_device_can_be_asked_before_any_plan():
    state = BackendState({"GEMS_VENDOR": "enflame"})
    state.driver = types.SimpleNamespace(current_device=int, target=lambda index: "3.0")
    state.ask_device()
    assert (state.arch, state.arch_source) == ("gcu300", "the driver")


def test_a_renamed_private_use_device_dispatches_on_that_key(monkeypatch):
    monkeypatch.setattr(torch_private, "private_use_name", lambda: "musa")
    assert BackendState({"GEMS_VENDOR": "mthreads"}).vendor.dispatch_key == "PrivateUse1"


def test_without_a_driver_module_the_generic_one_serves(machine):
    machine.build("cuda")
    made = BackendState({"GEMS_VENDOR": "metax"}).driver
    assert type(made) is driver.TritonDriver and (made.device_type, made.vendor) == ("cuda", known_vendors()["metax"])


@pytest.mark.parametrize(
    "vendor, reason", [("ascend", "no 'npu' device. Install torch_npu"), ("arm", "no backend for the CPU")]
)
def test_a_forced_vendor_says_what_is_missing(vendor, reason):
    with pytest.raises(RuntimeError, match=reason):
        _ = BackendState({"GEMS_VENDOR": vendor}).driver
