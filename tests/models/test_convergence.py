"""Each family trains alike with and without the model kernels."""

import pytest
import tiny
import torch

import flag_gems
from flag_gems.runtime.backend import get_backend_state


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    losses = []
    for step in range(steps):
        losses.append(tiny.gradients(model, **tiny.batch(step % 2))["loss"])
        optimizer.step()
    return torch.stack(losses)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_losses_and_weights_agree(family):
    ours, eager = tiny.pair(family)
    assert [each for each in flag_gems.kernel_report(ours) if not each.applied] == []
    start = {name: each.clone() for name, each in eager.state_dict().items()}
    steps = 3 if flag_gems.device == "cpu" else 20
    losses, expected = train(ours, steps), train(eager, steps)
    assert expected[2] < expected[0]
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)
    changes = [{name: each - start[name] for name, each in model.state_dict().items()} for model in (ours, eager)]
    tiny.assert_agree(*changes, tolerance=2e-3)
    assert {"norm", "sum_and_norm", "norm_backward", "rotary", "linear_cross_entropy"} <= tiny.ops_run()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_bfloat16_gradients_agree(family):
    ours, eager = tiny.pair(family, torch.bfloat16, num_hidden_layers=1)
    tiny.assert_agree(tiny.gradients(ours, **tiny.batch()), tiny.gradients(eager, **tiny.batch()), tolerance=0.05)


@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_gradients_agree_with_epilogues(family, monkeypatch):
    monkeypatch.setitem(get_backend_state().tuning.forced, "matmul_epilogue", dict(FUSES=True))
    ours, eager = tiny.pair(family, num_hidden_layers=1)
    tiny.assert_agree(tiny.gradients(ours, **tiny.batch()), tiny.gradients(eager, **tiny.batch()), tolerance=2e-3)
    assert {"gated_linear", "gated_linear_backward", "summed_matmul"} <= tiny.ops_run()


def test_gradients_agree_under_autocast(device):
    results = []
    for model in tiny.pair(num_hidden_layers=1):
        with torch.autocast(device, torch.bfloat16):
            results.append(tiny.gradients(model, **tiny.batch()))
    tiny.assert_agree(*results, tolerance=0.05)
