"""On Hopper, the projections of a decoding step get Hopper's skinny matmul."""

from __future__ import annotations

from functools import partial

from flag_gems.fused.decoding.linear import plan_linear
from flag_gems.runtime.declare import override
from flag_gems.vendors.nvidia.hopper.ops.matmul.skinny import choose_skinny

override("flag_gems::decode_linear", vendor="nvidia", arch="hopper")(partial(plan_linear, choose=choose_skinny))
