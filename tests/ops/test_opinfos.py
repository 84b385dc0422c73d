"""Every OpInfo, end to end with everything enabled: results and gradients, on contiguous and strided inputs."""

import functools
import warnings

import pytest
import torch

import flag_gems
from flag_gems.accuracy import compare
from flag_gems.harness.calls import tensors_in
from flag_gems.harness.tensors import seed
from flag_gems.runtime.declare import DECLARED, is_own, schema_for
from flag_gems.testing import opinfo

UNINITIALISED = "the result is uninitialised memory"
NOT_COMPARABLE = {
    **dict.fromkeys(
        ["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"], UNINITIALISED
    ),
    **dict.fromkeys(["resize_", "resize_as_"], UNINITIALISED),
    **dict.fromkeys(
        ["torch.ops.aten._efficient_attention_forward", "torch.ops.aten._flash_attention_forward"],
        "without dropout, its seed and offset are uninitialised memory",
    ),
}
MOST_TO_INTERPRET = {"grid_sampler_3d": 20000}  # elements of a sample's input. The larger ones would take minutes each
EXPECTED_FAILURES = {}  # an OpInfo's full name: why

INFOS = {
    info.full_name: info
    for infos in opinfo.all_opinfos().values()
    for info in infos
    if not info.name.startswith("_foreach")
}


@pytest.fixture(scope="module")
def other_random_ops():
    """Those that need not draw stock's numbers. The accuracy suite tests them."""
    same = {"native_dropout", "uniform_"} if flag_gems.runtime.device.info.matches_stock_random else set()
    seeded = [key for key in DECLARED if torch.Tag.nondeterministic_seeded in schema_for(key).overload.tags]
    names = [key for key in seeded if key not in same and not is_own(key) and "attention" not in key]
    return [key if "." in key else f"{key}.default" for key in names]


@functools.lru_cache(maxsize=64)
def weights_for(shape, dtype, device):
    """Stock's run comes first, so it makes these for both."""
    return torch.arange(1, shape.numel() + 1, device=device).cos().view(shape).to(dtype)


def evaluate(info, sample, dtype, setting):
    """The results and the gradients, from copies of the sample's tensors."""

    def copy(value):
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return value
        if value.dtype is not torch.float32:
            return value
        new = torch.empty(value.untyped_storage().nbytes() // 4, dtype=dtype, device=value.device)
        new.copy_(value.detach().as_strided(new.shape, (1,), 0))
        return (
            new.as_strided(value.shape, value.stride(), value.storage_offset())
            .detach()
            .requires_grad_(value.requires_grad)
        )

    sample = sample.transform(copy)
    leaves = [each for each in tensors_in((sample.input, sample.args, sample.kwargs)) if each.requires_grad]
    seed(0)
    with setting():
        returned = opinfo.apply(info, sample)
        results = [each for each in tensors_in(returned) if each.layout == torch.strided]
        # An OpInfo may say how to make its results unique, such as an eigenvector's sign, before differentiating.
        outputs = [each for each in tensors_in(sample.output_process_fn_grad(returned)) if each.requires_grad]
        outputs = [each for each in outputs if each.layout == torch.strided]
        weights = [weights_for(each.shape, each.dtype, each.device) for each in outputs]
        gradients = torch.autograd.grad(outputs, leaves, weights, allow_unused=True) if outputs and leaves else ()
    results += [each for each in gradients if each is not None and each.layout == torch.strided]
    return [
        torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in map(torch.detach, results)
    ]


@pytest.mark.parametrize("name", sorted(INFOS))
def test_opinfo(name, device, pytestconfig, other_random_ops):
    if name in NOT_COMPARABLE:
        pytest.skip(NOT_COMPARABLE[name])
    if name in EXPECTED_FAILURES:
        pytest.xfail(EXPECTED_FAILURES[name])
    info, quick = INFOS[name], pytestconfig.getoption("--quick")
    dtype = next((each for each in (torch.float32, torch.int64) if each in info.supported_dtypes(device)), None)
    samples = list(opinfo.samples(info, device, dtype))
    if device == "cpu" and name in MOST_TO_INTERPRET:
        samples = [each for each in samples if each.input.numel() <= MOST_TO_INTERPRET[name]]
    samples = list(opinfo.spread(samples, 2 if quick else None))
    warnings.simplefilter("ignore", UserWarning)
    if "as_strided" not in name and "sparse" not in name:
        samples += [each.noncontiguous() for each in samples[::-3]]
    for sample in samples[1:] if quick and len(samples) > 2 else samples:
        try:
            stock = evaluate(info, sample, torch.float32, flag_gems.disable)
        except (RuntimeError, AssertionError, TypeError):
            continue  # this build of PyTorch cannot run the sample
        ours = evaluate(info, sample, torch.float32, lambda: flag_gems.enable(unused=other_random_ops, policy="triton"))
        assert not [
            key for key, each in flag_gems.stats().items() if any("failed" in reason for reason in each.reasons)
        ]
        assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in stock]
        ours, stock = compare.fetch([ours, stock])
        if all(torch.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True) for a, b in zip(ours, stock)):
            continue
        # The sample is ill-conditioned, so judge by the error that stock itself makes.
        for a, b, exact in zip(ours, stock, evaluate(info, sample, torch.float64, flag_gems.disable)):
            floor = (
                (b - exact.to(b.device)).abs().nan_to_num(0, 0).max().item()
                if b.is_floating_point() and b.numel()
                else 0
            )
            compare.assert_accurate(a, b, exact, floor + 1e-5, tolerance=10)
    if not any(each.triton for each in flag_gems.stats().values()):
        pytest.skip("reaches none of our kernels")
