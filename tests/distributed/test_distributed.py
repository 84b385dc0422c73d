"""Two ranks under torchrun and `flag-gems run`: over gloo in the interpreter, over NCCL on GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flag_gems

pytest.importorskip("peft")

RANKS = 2
LOOPBACK = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def test_ddp_and_fsdp_train_as_stock_does():
    """One test, since starting the ranks takes most of its time."""
    variables = dict(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", OMP_NUM_THREADS="1")
    rank = [sys.executable, "-m", "flag_gems", "run", "--stats", str(Path(__file__).with_name("ranks.py")), "-x", "1"]
    if flag_gems.device != "cpu" and torch.accelerator.device_count() < RANKS:  # NCCL takes one rank a GPU and host
        rank = ["sh", "-c", 'NCCL_HOSTID=rank$RANK exec "$@"', "sh", *rank]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", *LOOPBACK, "--no-python"]
    done = subprocess.run([*torchrun, *rank], env=os.environ | variables, capture_output=True, text=True, timeout=900)
    print(done.stdout, done.stderr[-6000:], file=sys.stderr)
    assert done.returncode == 0
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    results = {(each.pop("name"), each.pop("rank")): each for each in lines}

    backend = "gloo" if flag_gems.device == "cpu" else "nccl"
    assert results["start", 1] == dict(backend=backend, ranks=RANKS, argv=["-x", "1"])
    for name in ("ddp", "ddp with kernels", "fsdp", "fsdp with kernels", "fsdp first with kernels"):
        first, second = results[name, 0], results[name, 1]
        assert first["checksum"] == second["checksum"], name
        assert first["losses"][-1] < first["losses"][0], name
        assert first["losses"] == pytest.approx(first["stock_losses"], rel=1e-3), name
        assert first["error"] < 2e-3, name
        fused = {"flag_gems::norm_backward", "flag_gems::rotary", "flag_gems::linear_cross_entropy"}
        assert set(second["ran"]) >= {"embedding", *(fused if "kernels" in name else ["silu_backward"])}, name
    assert results["tp", 1]["error"] < 1e-4 and {*fused, "flag_gems::gated"} <= set(results["tp", 1]["ran"])
    for name, tolerance in (("ddp", 1e-4), ("fsdp", 0.02), ("fsdp of the output layer", 1e-4)):
        assert results[f"logits, {name}", 1]["lazy"] and max(results[f"logits, {name}", 1]["errors"]) < tolerance, name
    for lora in (results["lora, ddp", 1], results["lora, fsdp", 1]):
        assert lora["error"] < 1e-3 and "flag_gems::lora_weight_gradients" in lora["ran"]
    assert "step 0: loss" in done.stdout  # the example's own
    for rank in range(RANKS):
        assert done.stderr.count(f"flag_gems.stats() [rank {rank}]") == 1
