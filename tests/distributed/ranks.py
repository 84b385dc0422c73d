"""Each rank of test_distributed.py. `flag-gems run` has enabled the library. Prints a line of JSON for a result."""

import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import flag_gems

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import train_distributed as example

warnings.filterwarnings("ignore", ".*logits=None")
warnings.simplefilter("error", flag_gems.runtime.observe.notices.KernelFailureWarning)
STEPS = 2 if flag_gems.device == "cpu" else 10


def say(name, **result):
    sys.stdout.write(json.dumps({"name": name, "rank": dist.get_rank(), **result}) + "\n")
    sys.stdout.flush()


def weights(model):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return torch.cat([each.detach().flatten() for each in whole])


def train(parallel, kernels):
    with flag_gems.disable():
        model = example.make_model()
        start = weights(model)
    model = example.parallelise(flag_gems.apply_kernels(model) if kernels else model, parallel)
    before = flag_gems.stats()
    losses = list(example.train(model, torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5), STEPS))
    ran = [key for key, each in flag_gems.stats().items() if each.triton > getattr(before.get(key), "triton", 0)]
    with flag_gems.disable():
        return losses, weights(model) - start, ran


example.join_the_others()
say("start", backend=dist.get_backend(), ranks=dist.get_world_size(), argv=sys.argv[1:])
with flag_gems.disable():
    stock_losses, stock_change, _ = train("ddp", kernels=False)
for parallel in ("ddp", "fsdp"):
    for kernels in (False, True):
        losses, change, ran = train(parallel, kernels)
        with flag_gems.disable():
            error = ((change - stock_change).norm() / stock_change.norm()).item()
            checksum = change.double().sum().item()
        name = f"{parallel} with kernels" if kernels else parallel
        say(name, losses=losses, stock_losses=stock_losses, error=error, checksum=checksum, ran=ran)
example.main(["--parallel", "fsdp", "--steps", "1"])
