"""Every op's planned outputs have the shapes, dtypes and strides of PyTorch's meta registrations, on CUDA and ROCm.

`torch.compile` lays out a graph from those registrations. Nothing is compiled or run here.
"""

import functools

import pytest
import torch

from flag_gems.harness.calls import quietly
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.planner import Planning
from flag_gems.testing import suite
from flag_gems.vendors.amd import driver as amd
from flag_gems.vendors.nvidia import driver as nvidia

pytestmark = pytest.mark.interpreter

PLATFORMS = {"cuda": (nvidia, "sm_80"), "rocm": (amd, "gfx942")}

# For these, the meta registration differs from stock's eager kernel. We follow the kernel: see the accuracy suite.
# Their strides differ only if an input is not contiguous.
OTHER_STRIDES = {
    *("binary_cross_entropy", "binary_cross_entropy_backward", "huber_loss_backward", "mse_loss_backward"),
    *("smooth_l1_loss_backward", "elu_backward", "_log_softmax_backward_data", "_fused_rms_norm"),
    *("index.Tensor", "isin.Tensor_Tensor", "pow.Scalar", "convolution_backward", "pixel_unshuffle"),
}
OTHER_STRIDES_ON_CUDA = {"convolution"}  # cuDNN keeps channels-last
OTHER_OUTPUTS = {
    ("huber_loss", 0),  # the kernel does not promote
    ("log_sigmoid_forward", 1),  # the GPU's kernel leaves the buffer empty
}


@functools.cache
def planning_on(platform):
    module, target = PLATFORMS[platform]
    driver = module.make_compile_only_driver(target)
    state = BackendState({"GEMS_VENDOR": driver.vendor.name, "ARCH": target})
    return functools.cache(functools.partial(Planning, state=state, driver=DryDriver(driver), routes=False))


def as_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def meta_outputs(call, platform):
    """None if PyTorch has no meta kernel for the call, as when a size depends on data."""
    arguments = [torch.device("meta") if isinstance(each, torch.device) else each for each in call.arguments]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "cuda", "13.0" if platform == "cuda" else None)
        patch.setattr(torch.version, "hip", "7.0" if platform == "rocm" else None)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
        try:
            returned = quietly(call.but(arguments=arguments).map_tensors(as_meta))
        except Exception:
            return None
    return returned if len(call.schema.returns) > 1 else (returned,)


def layout(shape, dtype, strides):
    """Without the strides that address nothing."""
    return tuple(shape), dtype, [stride for size, stride in zip(shape, strides) if size > 1 and 0 not in shape]


def pairs(plan, planned, meta):
    buffers = {each.operand_index: each for each in plan.buffers}
    for ours, theirs in zip(planned, meta):
        if isinstance(ours, list):
            yield from pairs(plan, ours, theirs)
        elif isinstance(ours, TensorSpec) and theirs is not None:
            ours = buffers.get(ours.operand_index, ours)  # a replay returns the buffer, whichever view names it
            yield layout(ours.shape, ours.dtype, ours.strides), layout(theirs.shape, theirs.dtype, theirs.stride())


def may_differ(call, platform, position, ours, theirs):
    if (call.key, position) in OTHER_OUTPUTS:
        return True
    is_known = call.key in OTHER_STRIDES or (platform == "cuda" and call.key in OTHER_STRIDES_ON_CUDA)
    return is_known and ours[:2] == theirs[:2] and not all(each.is_contiguous() for each in call.tensors)


def functional_calls(family):
    for op in suite.all_ops().values():
        if op.family == family:
            calls = suite.own_calls(op, "cpu", op.quick_dtypes[0])
            yield from (each for each in calls if not (each.schema.written or DECLARED[each.key].composed))


@pytest.mark.parametrize("family", sorted({op.family for op in suite.all_ops().values()}))
def test_planned_outputs_match_the_meta_registrations(family, monkeypatch):
    monkeypatch.delenv("PYTORCH_MIOPEN_SUGGEST_NHWC", raising=False)
    compared, differences = 0, {}
    for call in functional_calls(family):
        for platform in PLATFORMS:
            plan = planning_on(platform)(call.key).plan_or_raise(describe(call.schema, call.arguments, "cuda", True))
            meta = None if plan.decline else meta_outputs(call, platform)
            for position, (ours, theirs) in enumerate(pairs(plan, plan.results, meta or ())):
                compared += 1
                if ours != theirs and not may_differ(call, platform, position, ours, theirs):
                    where = f"{call.key} on {platform}, output {position}"
                    differences.setdefault(where, f"{where}: planned {ours}, meta {theirs}, in {call}")
    assert compared
    assert not differences, "\n".join(differences.values())
