"""Depthwise convolution and patch embeddings at drawn shapes."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import flag_gems


def with_gradients(function, *tensors):
    """The upstream gradient is expanded along the batch."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    y = function(*leaves)
    grad = (torch.arange(y[0].numel(), device=y.device) % 7 - 3).to(y.dtype).view(y.shape[1:]).expand_as(y)
    return y, *torch.autograd.grad(y, leaves, grad)


def draw_depthwise(draw, rank, channels):
    strides = [draw.randint(1, 3) for _ in range(rank)]
    gaps = [draw.randint(1, 2) if each == 1 else 1 for each in strides]
    options = dict(stride=strides, dilation=gaps, padding=[draw.randint(0, 3) for _ in strides], groups=channels)
    return (channels, 1, *[draw.randint(1, 4) for _ in strides]), options


def draw_patches(draw, rank, channels):
    taps = [draw.randint(2, 3) for _ in range(rank)]
    return (draw.choice([5, 8]), channels, *taps), dict(stride=taps)


@pytest.mark.conv
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", [draw_depthwise, draw_patches])
def test_small_integers_give_exact_results(kind, seed, device):
    draw = random.Random(seed)
    rank, channels = draw.randint(1, 2), draw.choice([2, 3, 8])
    weight, options = kind(draw, rank, channels)
    shapes = (2, channels, *[draw.randint(7, 12) for _ in range(rank)]), weight, weight[:1]
    x, weight, bias = (torch.randint(-2, 3, each, device=device).half() for each in shapes)
    if seed % 2:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    function = functools.partial(getattr(F, f"conv{rank}d"), **options)
    expected = with_gradients(function, *[each.cpu().double() for each in (x, weight, bias)])
    with flag_gems.only_enable(include=["convolution", "convolution_backward"], policy="strict"):
        ours = with_gradients(function, x, weight, bias)
    torch.testing.assert_close([each.cpu().double() for each in ours], list(expected), rtol=0, atol=0)


@pytest.mark.conv
@pytest.mark.gpu
@pytest.mark.parametrize("groups, taps", [(8, 3), (1, 2)])
def test_strides_follow_the_switch_of_cudnn(groups, taps, device):
    x = torch.randint(-2, 3, (2, 8, 8, 8), device=device).half().movedim(-1, 1)
    weight = torch.randint(-2, 3, (8, 8 // groups, taps, taps), device=device).half()
    function = functools.partial(F.conv2d, stride=2, groups=groups)
    for enabled in (True, False, True):
        with torch.backends.cudnn.flags(enabled=enabled):
            expected = with_gradients(function, x, weight)
            with flag_gems.only_enable(include=["convolution", "convolution_backward"], policy="strict"):
                ours = with_gradients(function, x, weight)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)
        assert [each.is_contiguous() for each in ours] == [each.is_contiguous() for each in expected]


@pytest.mark.conv
def test_one_transposed_token_gives_stocks_strides(device):
    x, weight = torch.randn(3, 1, 8, device=device).mT, torch.randn(8, 1, 4, device=device)
    expected = F.conv1d(x, weight, padding=3, groups=8)
    with flag_gems.only_enable(include=["convolution"], policy="strict"):
        torch.testing.assert_close(F.conv1d(x, weight, padding=3, groups=8), expected, check_stride=True)
