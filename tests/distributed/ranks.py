"""Each rank of test_distributed.py. `flag-gems run` has enabled the library. Prints a line of JSON for a result."""

import json
import sys
import warnings
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import flag_gems

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import train_distributed as example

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
    if parallel == "fsdp first":
        model = flag_gems.apply_kernels(example.parallelise(model, "fsdp"))
    else:
        model = example.parallelise(flag_gems.apply_kernels(model) if kernels else model, parallel)
    before = flag_gems.stats()
    losses = list(example.train(model, torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5), STEPS))
    ran = [key for key, each in flag_gems.stats().items() if each.triton > getattr(before.get(key), "triton", 0)]
    with flag_gems.disable():
        return losses, weights(model) - start, ran


def tensor_parallel(kernels):
    """The loss and the gradients, with the heads and the MLP's rows shared out among the ranks."""
    model, tokens = example.make_model(), example.batch(0)
    plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in ("self_attn.[qkv]", "mlp.gate", "mlp.up")}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    parallelize_module(model, example.init_device_mesh(example.DEVICE, (dist.get_world_size(),)), plan)
    loss = (flag_gems.apply_kernels(model) if kernels else model)(input_ids=tokens, labels=tokens).loss
    grads = torch.autograd.grad(loss, [*model.parameters()])
    return torch.cat([(each.to_local() if hasattr(each, "to_local") else each).flatten() for each in (loss, *grads)])


def shard_the_output_layer(model):
    for module in (model.lm_head, model):
        example.fully_shard(module, mesh=example.init_device_mesh(example.DEVICE, (dist.get_world_size(),)))
    return model


WRAPPERS = {
    "ddp": lambda model: example.DistributedDataParallel(model, find_unused_parameters=True),
    "fsdp": lambda model: example.parallelise(model, "fsdp", torch.bfloat16),
    "fsdp of the output layer": shard_the_output_layer,
}


def read_logits(wrap, kernels):
    """Steps that read them never, in the loss, and after the optimizer. The kernel is applied after the wrapping."""
    model, tokens = wrap(example.make_model()), example.batch(dist.get_rank())
    if kernels:
        flag_gems.apply_kernels(model, exclude=set(flag_gems.KernelType) - {flag_gems.KernelType.LOSS})
    optimizer, start = torch.optim.SGD(model.parameters(), lr=0.3), weights(model)
    for step in range(3):
        outputs = model(input_ids=tokens, labels=tokens)
        (outputs.loss + (outputs.logits.square().mean() if step == 1 else 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return kernels and outputs.logits.contents.values is None, [outputs.logits.float(), weights(model) - start]


def train_adapters(parallel, kernels):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = example.make_model()
    if kernels:
        flag_gems.apply_kernels(model, exclude={flag_gems.KernelType.FLASH_ATTENTION, flag_gems.KernelType.LOSS})
    start = weights(peft.inject_adapter_in_model(config, model))
    model = example.parallelise(model, parallel)
    list(example.train(model, torch.optim.SGD(model.parameters(), lr=0.3), 2))
    return weights(model) - start


example.join_the_others()
say("start", backend=dist.get_backend(), ranks=dist.get_world_size(), argv=sys.argv[1:])
with flag_gems.disable():
    stock_losses, stock_change, _ = train("ddp", kernels=False)
for parallel in ("ddp", "fsdp", "fsdp first"):
    for kernels in (False, True)[parallel == "fsdp first" :]:
        losses, change, ran = train(parallel, kernels)
        with flag_gems.disable():
            error = ((change - stock_change).norm() / stock_change.norm()).item()
            checksum = change.double().sum().item()
        name = f"{parallel} with kernels" if kernels else parallel
        say(name, losses=losses, stock_losses=stock_losses, error=error, checksum=checksum, ran=ran)
with flag_gems.disable():
    stock, before = tensor_parallel(False), flag_gems.stats()
    error = ((tensor_parallel(True) - stock).norm() / stock.norm()).item()
    say("tp", error=error, ran=[key for key, each in flag_gems.stats().items() if each != before.get(key)])
for name, wrap in WRAPPERS.items():
    with flag_gems.disable():
        (lazy, ours), (_, stock) = read_logits(wrap, True), read_logits(wrap, False)
        say(f"logits, {name}", lazy=lazy, errors=[((a - b).norm() / b.norm()).item() for a, b in zip(ours, stock)])
for parallel in ("ddp", "fsdp"):
    with flag_gems.disable():
        stock, before = train_adapters(parallel, False), flag_gems.stats()
        error = ((train_adapters(parallel, True) - stock).norm() / stock.norm()).item()
    say(
        f"lora, {parallel}",
        error=error,
        ran=[key for key, each in flag_gems.stats().items() if each != before.get(key)],
    )
example.main(["--parallel", "fsdp", "--steps", "1"])
