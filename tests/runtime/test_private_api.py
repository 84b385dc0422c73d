"""Each private piece that the adapters use, so that a release that moves one fails here by name."""

import functools
import importlib
import inspect
import re

import pytest
import torch

from flag_gems.runtime.adapters import torch_private, triton_private

ONLY_WITH_CUDA = ("_cuda_getDevice", "_cuda_getCurrentRawStream")
TRITON_PIECES = [
    "triton.runtime._allocation:_allocator.set",
    "triton.runtime.cache:triton_key",
    "triton.runtime.jit:JITFunction.is_gluon",
    "triton.runtime.jit:JITFunction.cache_key",
    "triton.experimental.gluon._runtime:GluonASTSource",
    "triton.backends.nvidia.driver:CudaLauncher",
    "triton.backends.nvidia.driver:CudaUtils",
    "triton.runtime:driver.set_active",
    "triton.runtime.interpreter:_patch_lang",
    "triton.runtime.interpreter:InterpreterBuilder.create_masked_load",
    "triton.runtime.interpreter:ScanOps.generic_scan",
    "triton:knobs.cache.scope",
    "triton.runtime.cache:FileCacheManager.get_group",
    "triton.runtime.jit:DependenciesFinder._update_hash",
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


def compiled_launch(key, *arguments):
    from flag_gems.runtime.backend import BackendState
    from flag_gems.runtime.planning.describe import describe
    from flag_gems.runtime.planning.planner import Planning
    from flag_gems.vendors.nvidia.driver import make_compile_only_driver

    state = BackendState({"GEMS_VENDOR": "nvidia", "ARCH": "sm_90"})
    state.load()
    planning = Planning(key, state, make_compile_only_driver("sm_90"), routes=False)
    (launch,) = planning.plan_or_raise(describe(planning.schema, arguments, "cuda", pretend=True)).launches
    return launch


def parameters_in(ptx):
    """The type of each parameter of the entry point."""
    return re.findall(r"\.param (?:\.align \d+ )?\.(\w+)", ptx.partition(".entry")[2].partition(")")[0])


@pytest.mark.interpreter
@pytest.mark.filterwarnings("error")
def test_a_compiled_kernel_ends_with_two_scratch_pointers():
    """The native replay passes the flat parameters and then these."""
    launch = compiled_launch("mul.Tensor", torch.ones(64), 2.5)
    compiled = launch.kernel.compiled
    assert compiled.name == "gems_mul_flat" and compiled.metadata.enable_fp_fusion
    assert len(parameters_in(compiled.asm["ptx"])) == len(launch.parameters) + 2


@pytest.mark.interpreter
def test_a_descriptor_is_passed_as_its_tensor_map_sizes_and_strides():
    from flag_gems.runtime.planning.plan import DESCRIPTOR
    from flag_gems.vendors.nvidia.driver import CudaDriver

    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    launch = compiled_launch("mm", x, x.t())
    descriptors = [what for source, what in launch.parameters if source == DESCRIPTOR]
    types = " ".join(parameters_in(launch.kernel.compiled.asm["ptx"]))
    assert len(re.findall("b8 u32 u32 u64 u64", types)) == len(descriptors) == 3
    assert len(types.split()) == len(launch.parameters) + 4 * len(descriptors) + 2
    bfloat16, swizzle_128_bytes = 9, 3  # as cuda.h numbers them
    for position, descriptor in enumerate(descriptors):
        words = CudaDriver.native_descriptor(None, launch.kernel, position, descriptor)
        assert words == [bfloat16, swizzle_128_bytes, 2, 4096, 4096, *descriptor.block[::-1], 8192, 0]
