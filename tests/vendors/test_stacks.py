"""Releases of torch and Triton other than the installed ones, and what installing may touch."""

import types
from pathlib import Path

import pytest
import torch
import triton

import flag_gems
from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.devices import stack
from flag_gems.runtime.devices.compiling import Compiler
from flag_gems.runtime.planning.variants import Variant


def test_tritons_release_is_read_without_importing_it():
    assert stack.triton_release() == tuple(map(int, triton.__version__.split(".")[:2]))


@pytest.mark.parametrize(
    "torch_version, release, message",
    [
        ("2.9.0+das.opt1.dtk2604", (3, 3), None),
        ("2.10.0a0+git1234", (3, 10), None),
        ("2.8.0+spacemit.0", (3, 6), "this is torch 2.8 with Triton 3.6"),
        ("2.9.0+cu129", (3, 0), "this is torch 2.9 with Triton 3.0"),
        ("2.13.0+cpu", None, "pip install triton"),
    ],
)
def test_an_unusable_stack_has_no_vendor_but_keeps_its_device(monkeypatch, torch_version, release, message):
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(stack, "triton_release", lambda: release)
    state = BackendState({"GEMS_VENDOR": "metax"})
    assert (state.vendor_name, state.device_name) == (None if message else "metax", "cuda")
    assert message in stack.why_unusable() if message else stack.why_unusable() is None


def test_an_old_stack_gets_one_message_and_stock(python):
    done = python(
        """
        import torch
        torch.__version__ = "2.7.1"
        import flag_gems

        for _ in range(2):
            with flag_gems.enable():
                assert (torch.ones(3) + 1).tolist() == [2, 2, 2] and not flag_gems.all_registered_keys()
        """,
        GEMS_VENDOR=flag_gems.vendor_name,
    )
    assert done.stderr.count("flag_gems:") == 1 and "at least torch 2.9 and Triton 3.3" in done.stderr


def test_installing_asks_for_no_triton_and_no_version_of_torch():
    """pip would replace a vendor's builds to meet either."""
    lines = (Path(__file__).parents[2] / "pyproject.toml").read_text().splitlines()
    requirements = [each for line in lines if " = [" in line and "module" not in line for each in line.split('"')[1::2]]
    assert [each for each in requirements if each.startswith(("torch", "triton"))] == ["torch"]


@pytest.mark.parametrize("columns, stages", [(256, 2), (512, 1), (672, None)])
def test_a_kernel_must_fit_blackwells_tensor_memory(monkeypatch, columns, stages):
    def compile_variant(variant, *rest):
        used = dict(variant.options)["num_stages"]
        return types.SimpleNamespace(metadata=types.SimpleNamespace(shared=0, tmem_size=columns * used, stages=used))

    monkeypatch.setattr(triton_private, "compile_variant", compile_variant)
    compiler = Compiler(triton_private.GPUTarget("cuda", 100, 32), {}, None)
    variant = Variant(None, "gems_wide", (), (("num_stages", 3),))
    if stages:
        assert compiler.compile(variant, 232448).metadata.stages == stages
    else:
        with pytest.raises(RuntimeError, match="672 columns of tensor memory"):
            compiler.compile(variant, 232448)
