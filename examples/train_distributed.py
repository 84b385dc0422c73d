"""Trains a small Llama with DDP or FSDP2, with flag_gems on and its model kernels applied. Needs transformers.

torchrun --standalone --nproc-per-node gpu examples/train_distributed.py --parallel fsdp
GEMS_VENDOR=interpreter torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --steps 2
"""

import argparse
import os

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import flag_gems

DEVICE = flag_gems.device
# The interpreter runs about a million elements a second.
VOCABULARY, WIDTH, LAYERS, LENGTH = (64, 32, 1, 6) if DEVICE == "cpu" else (8192, 512, 2, 256)


def join_the_others():
    if DEVICE != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    dist.init_process_group(dist.get_default_backend_for_device(DEVICE))


def make_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=max(WIDTH // 64, 2),
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).to(DEVICE)


def parallelise(model, parallel, dtype=torch.float32):
    """FSDP2 computes in `dtype` and keeps float32 shards. DDP keeps and computes in `dtype`."""
    if parallel == "ddp":
        return DistributedDataParallel(model.to(dtype))
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def batch(rank):
    """Each rank learns to count, from numbers of its own."""
    starts = torch.randint(VOCABULARY, (2, 1), generator=torch.Generator().manual_seed(rank))
    return ((starts + torch.arange(LENGTH)) % VOCABULARY).to(DEVICE)


def train(model, optimizer, steps):
    """Yields each step's loss, averaged over the ranks."""
    tokens = batch(dist.get_rank())
    for _ in range(steps):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        yield total.item() / dist.get_world_size()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args(argv)
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            parser.error("start it with torchrun, as --help shows")
        join_the_others()

    model = make_model()
    flag_gems.enable()  # in each rank
    flag_gems.apply_kernels(model)  # after the move to the device, and before the wrapping
    model = parallelise(model, arguments.parallel, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, loss in enumerate(train(model, optimizer, arguments.steps)):
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
