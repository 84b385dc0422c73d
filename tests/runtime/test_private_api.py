"""Each private piece that the adapters use, so that a release that moves one fails here by name."""

import functools
import importlib
import inspect
import re

import pytest
import torch

from flag_gems.runtime import torch_private, triton_private

ONLY_WITH_CUDA = ("_cuda_getDevice", "_cuda_getCurrentRawStream")
TRITON_PIECES = [
    "triton.runtime._allocation:_allocator.set",
    "triton.runtime.cache:triton_key",
    "triton.runtime.jit:JITFunction.is_gluon",
    "triton.runtime.jit:JITFunction.cache_key",
    "triton.experimental.gluon._runtime:GluonASTSource",
    "triton.backends.nvidia.driver:CudaLauncher",
    "triton.backends.nvidia.driver:CudaUtils",
    "triton.runtime.interpreter:_patch_lang",
    "triton.runtime.interpreter:InterpreterBuilder.create_masked_load",
    "triton.runtime.interpreter:ScanOps.generic_scan",
    "triton:knobs.cache.scope",
]


@pytest.mark.parametrize("path", sorted(set(re.findall(r"\b_C\.([\w.]+)", inspect.getsource(torch_private)))))
def test_torch_has(path):
    if path in ONLY_WITH_CUDA and not torch.version.cuda:
        pytest.skip("this build has no CUDA")
    assert functools.reduce(getattr, path.split("."), torch._C) is not None


@pytest.mark.parametrize("piece", TRITON_PIECES)
def test_triton_has(piece):
    module, path = piece.split(":")
    assert functools.reduce(getattr, path.split("."), importlib.import_module(module)) is not None


def test_the_launch_convention_is_known():
    assert triton_private.VERSION in triton_private.KNOWN_CONVENTIONS


def test_a_compiled_kernel_ends_with_two_scratch_pointers():
    """The native replay passes the flat parameters and then these."""
    from flag_gems.runtime.backend import get_backend_state
    from flag_gems.runtime.describe import describe
    from flag_gems.runtime.planning import Planning
    from flag_gems.vendors.nvidia.driver import make_compile_only_driver

    planning = Planning("mul.Tensor", get_backend_state(), make_compile_only_driver("sm_90"))
    (launch,) = planning.plan_or_raise(describe(planning.schema, [torch.ones(64), 2.5], "cuda", pretend=True)).launches
    assert launch.kernel.compiled.name == "gems_mul_flat"
    if "ptx" in launch.kernel.compiled.asm:
        assert len(re.findall(r"^\s*\.param ", launch.kernel.compiled.asm["ptx"], re.M)) == len(launch.parameters) + 2
