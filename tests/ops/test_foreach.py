"""In-place ops on lists: tensors that share memory, and inference tensors."""

import pytest
import torch

import flag_gems


def triton_calls():
    return sum(each.triton for each in flag_gems.stats().values())


ALIASED = {
    "across_positions": lambda a, b, c, ones: torch._foreach_add_([a, b, c], [ones, c, a]),
    "written_twice": lambda a, b, c, ones: torch._foreach_mul_([a, b, a], 3),
    "partly": lambda a, b, c, ones: torch._foreach_neg_([a[:5], b, a[4:]]),
    "inside_a_longer_one": lambda a, b, c, ones: torch._foreach_add_([c, b, a[6:]], [a, b, a[:2]]),
    "copy": lambda a, b, c, ones: torch._foreach_copy_([a, b, c], [ones * 5, c, a]),
    "third_list": lambda a, b, c, ones: torch._foreach_addcmul_([a, b, c], [ones, ones, ones], [ones, c, a]),
}


@pytest.mark.parametrize("function", ALIASED.values(), ids=ALIASED)
def test_aliased_lists_give_stocks_result(function, device):
    def run():
        # With one float64, stock goes through the lists in order on a GPU too.
        tensors = [torch.ones(8, device=device, dtype=torch.float64 if i == 1 else None) for i in range(4)]
        function(*tensors)
        return tensors

    expected = run()
    with flag_gems.enable(policy="strict"):
        flag_gems.reset_stats()
        result = run()
    torch.testing.assert_close(result, expected)
    assert any("operands overlap" in each.reasons for each in flag_gems.stats().values())


def test_harmless_aliasing_runs_in_triton_and_is_checked_on_every_call(device):
    flat, shared = torch.ones(12, device=device), torch.ones(4, device=device)
    a, b, c = flat.split(4)
    with flag_gems.only_enable(include=["_foreach_add_"], policy="strict"):
        flag_gems.reset_stats()
        for _ in range(2):
            torch._foreach_add_([c, a, b], [c, shared, shared])
        assert triton_calls() == 2 and flat.tolist() == [3] * 8 + [4] * 4
        torch._foreach_add_([c, a, b], [c, shared, c])
        assert triton_calls() == 2


def test_a_fused_optimizer_leaves_shared_state_to_stock(device):
    params, grads, velocities = ([torch.ones(8, device=device) for _ in range(2)] for _ in range(3))
    settings = dict(weight_decay=0.0, momentum=0.5, lr=0.1, dampening=0.0, nesterov=False, maximize=False)
    with flag_gems.only_enable(include=["_fused_sgd"], policy="strict"):
        flag_gems.reset_stats()
        torch._fused_sgd_(params, grads, velocities, is_first_step=False, **settings)
        torch._fused_sgd_(params, grads, [velocities[0]] * 2, is_first_step=False, **settings)
    counts = flag_gems.stats()["_fused_sgd_"]
    assert counts.triton == 1 and counts.reasons == {"operands overlap": 1}


@pytest.mark.parametrize(
    "function",
    [torch._foreach_sqrt_, lambda xs: torch._foreach_add_(xs, 1), lambda xs: torch._foreach_copy_(xs, xs)],
    ids=["sqrt", "add", "copy"],
)
def test_inference_tensors_are_written_only_in_inference_mode(function, device):
    with torch.inference_mode():
        frozen = torch.ones(8, device=device)
    tensors = [torch.ones(8, device=device), frozen]
    with flag_gems.enable(policy="strict"):
        flag_gems.reset_stats()
        with torch.inference_mode():
            function(tensors)
        assert triton_calls() == 1
        with pytest.raises(RuntimeError, match="inference tensor"):
            function(tensors)
