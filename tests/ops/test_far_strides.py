"""Small tensors whose strides fit in int32, but whose offsets do not. On a CPU the gaps are never given memory."""

import pytest
import torch
import torch.nn.functional as F

import flag_gems

CALLS = {
    "cumsum": ((1700, 16), lambda x: x.cumsum(0, dtype=torch.float32)),
    "sum": ((40, 16), lambda x: x.sum(0, dtype=torch.float32)),
    "layer_norm": ((5, 16), lambda x: F.layer_norm(x, [16])),
    "sort": ((9, 4), lambda x: x.sort(0).values),
    "depthwise": ((5, 2, 6), lambda x: F.conv1d(x, x.new_ones(2, 1, 3), groups=2)),
    "grid_sample": ((3, 2, 4, 2), lambda x: F.grid_sample(x, x, align_corners=False)),
    "pixel_shuffle": ((4, 3, 5), lambda x: F.pixel_shuffle(x, 2)),
    "segment_reduce": ((6, 4), lambda x: torch.segment_reduce(x, "max", offsets=torch.arange(0, 7, 3).to(x.device))),
    "running_statistics": ((4,), lambda x: (F.batch_norm(x.new_ones(3, 4), x, x.new_ones(4), training=True), x)[1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_matches_the_compact_tensor(name, device):
    shape, function = CALLS[name]
    compact = torch.randint(-4, 5, shape, device=device).bfloat16()
    strides = ((2**31 + 2**24) // (shape[0] - 1), *compact.stride()[1:])
    far = torch.empty_strided(shape, strides, dtype=compact.dtype, device=device).copy_(compact)
    with flag_gems.use_gems(policy="strict"):
        ours = function(far)
    torch.testing.assert_close(ours, function(compact), rtol=0.02, atol=0.02)
