"""Every import of Gluon, under names that stay the same from Triton 3.6 to 3.9.

Gluon is experimental, and its names move between releases. Triton 3.3 has none, so only an architecture's own kernels
may import this module.
"""

from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

__all__ = [
    "GluonASTSource",
    "constexpr_function",
    "cp_async",
    "cp_async_arrive",
    "cp_async_wait",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "mma_v2",
    "reinterpret",
    "sync_warpgroup",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

# The new name comes first: Triton 3.9 keeps the old ones as functions that raise.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
cp_async_arrive = async_copy.mbarrier_arrive
cp_async_wait = async_copy.wait_group

# Within `gl.warp_specialize`, this barrier holds only the warps of its own partition.
sync_warpgroup = getattr(gl, "barrier", None) or gl.thread_barrier

# (buffer, dtype, shape, layout): the same shared memory, seen as another tensor.
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
