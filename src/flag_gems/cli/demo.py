"""Train and decode a small transformer with and without the library, and compare."""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.runtime.devices import stack
from flag_gems.runtime.planning.ambient import POLICIES


class Outcome(NamedTuple):
    losses: list[float]
    tokens: list[int]
    training_seconds: float
    decoding_seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", choices=POLICIES, default="triton", help="default: triton")


def _timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = job()  # each job ends by reading its result, which waits for the device
    return result, time.perf_counter() - start


def _train_and_decode(setting: Callable[[], Any], is_small: bool) -> Outcome:
    from flag_gems.cli.demo_model import Transformer

    width, layers, batch, length, steps, new_tokens = (32, 1, 2, 16, 4, 4) if is_small else (512, 4, 16, 128, 30, 24)
    torch.manual_seed(0)
    model = Transformer(vocabulary=64, width=width, layers=layers, longest=length).to(flag_gems.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2 if is_small else 3e-4, foreach=not is_small)
    # The text counts upward in threes, which is quick to learn.
    text = ((torch.randint(64, (batch, 1)) + 3 * torch.arange(length + 1)) % 64).to(flag_gems.device)

    def step() -> torch.Tensor:
        with torch.autocast(flag_gems.device, torch.bfloat16, enabled=not is_small):
            loss = torch.nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def decode() -> list[int]:
        tokens = text[:1, :4]
        for _ in range(new_tokens):
            tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
        return tokens[0].tolist()

    with setting():
        losses, training = _timed(lambda: torch.stack([step() for _ in range(steps)]).tolist())
        tokens, decoding = _timed(decode)
    return Outcome(losses, tokens, training, decoding)


def run(arguments: argparse.Namespace) -> int:
    if problem := stack.why_unusable():
        raise ValueError(problem)
    if flag_gems.vendor_name in (None, "interpreter") and not importlib.util.find_spec("numpy"):
        raise ValueError("without an accelerator the demo runs in Triton's interpreter, which needs: pip install numpy")
    if flag_gems.vendor_name is None:  # the vendor is fixed at import
        print("No accelerator found: the kernels will run in Triton's interpreter.", flush=True)
        command = [sys.executable, "-m", "flag_gems", "demo", "--policy", arguments.policy]
        return subprocess.run(command, env={**os.environ, "GEMS_VENDOR": "interpreter"}).returncode
    interpreted = flag_gems.vendor_name == "interpreter"
    settings: dict[str, Callable[[], Any]] = {
        "stock": flag_gems.disable,
        "flag_gems": lambda: flag_gems.enable(policy=arguments.policy),
    }
    outcomes = {}
    for name, setting in settings.items():
        if not interpreted:
            print(f"Warming up {name}; the first run compiles kernels.", flush=True)
            _train_and_decode(setting, interpreted)
        flag_gems.reset_stats()
        outcomes[name] = _train_and_decode(setting, interpreted)
    stock, ours = outcomes.values()
    print(f"\nWhat ran where:\n{flag_gems.stats()}\n")
    print(f"{'':<10} {'first loss':>10} {'last loss':>10} {'training':>10} {'decoding':>10}  tokens")
    for name, each in outcomes.items():
        times = f"{each.training_seconds * 1e3:7.0f} ms {each.decoding_seconds * 1e3:7.0f} ms"
        print(
            f"{name:<10} {each.losses[0]:10.5f} {each.losses[-1]:10.5f} {times}  {' '.join(map(str, each.tokens[:12]))}"
        )
    if interpreted:
        print("\nThese times mean nothing: the kernels were interpreted on the CPU.")
    gap = max(abs(a - b) for a, b in zip(stock.losses, ours.losses))
    agree = gap <= (1e-4 if interpreted else 2**-7) * stock.losses[0] and stock.tokens == ours.tokens
    tokens = "the same tokens" if stock.tokens == ours.tokens else "other tokens"
    print(f"\nThe two {'agree' if agree else 'DISAGREE'}: losses within {gap:.1e} at every step, and {tokens}.")
    return 0 if agree else 1
