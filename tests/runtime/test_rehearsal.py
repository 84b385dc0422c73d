"""Running a model's step on stand-ins, in a confined process, to learn its calls."""

import inspect
import sys

import pytest
import triton

from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.backend import get_backend_state

REHEARSE = """
    import os, tempfile, torch
    from torch import nn
    from flag_gems.runtime.backend import get_backend_state
    from flag_gems.runtime.background import messages, rehearsal
    from flag_gems.runtime.declare import DECLARED
    from flag_gems.runtime.devices.machine import Machine
    from flag_gems.runtime.dispatch import scopes

    state = get_backend_state()
    state.load()

    def rehearse(model, *args):
        scopes.applied = scopes.Settings(frozenset(DECLARED))
        step = rehearsal.current_step([(model, args, {})], True, state.driver)
        with tempfile.TemporaryFile() as outbox:
            like = messages.Planned("", None, True, {}, True)
            os.waitpid(rehearsal.start(step, like, Machine.of(state.driver, -1), outbox.fileno()), 0)
            return {each.key: each.call.arguments for each in messages.Reader(outbox.fileno()).arrived()}
"""


@pytest.mark.interpreter
def test_a_rehearsal_finds_a_whole_step_and_takes_no_memory_for_it(python):
    code = """
    import resource

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, factor, x: x * factor)
        backward = staticmethod(lambda ctx, grad: (None, grad.expm1()))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm, self.head = nn.Embedding(100, 1024), nn.LayerNorm(1024), nn.Linear(1024, 100)

        def forward(self, tokens, mask):
            x = Twice.apply(2, self.norm(self.table(tokens.expand(1024, -1))))
            heads = x.view(1024, -1, 16, 64).transpose(1, 2)
            x = x + nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
            return self.head(x.sin() if mask.all() else x.cos())

    model, tokens = Model(), torch.ones(1, 2048, dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.parameters())
    calls = rehearse(model, tokens, tokens)
    assert calls.keys() >= {"sin", "addmm", "_scaled_dot_product_efficient_attention", "nll_loss_forward"}, [*calls]
    assert calls.keys() >= {"expm1", "native_layer_norm_backward", "embedding_dense_backward"}, [*calls]
    assert "_foreach_addcdiv_.ScalarList" in calls and calls["sin"][0].shape == (1024, 2048, 1024)
    assert "sin" in calls and "cos" in (masked := rehearse(model.requires_grad_(False), tokens, tokens.tril()))
    assert "sin" not in masked and not optimizer.state
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss < 2 * 2**20  # KiB. One activation has 8 GiB
    """
    python(REHEARSE + code)


@pytest.mark.interpreter
def test_a_rehearsal_finds_both_ways_to_run_an_adapter(python):
    pytest.importorskip("peft")
    code = """
    import flag_gems, peft
    state.tuning.forced["lora_matmul"] = dict(FUSES=True)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)).bfloat16(), peft.LoraConfig(target_modules=["0"]))
    calls = rehearse(flag_gems.apply_kernels(model), torch.ones(4, 8, dtype=torch.bfloat16))
    assert {f"flag_gems::lora_{each}" for each in ("shrink", "expand", "matmul", "weight_gradients")} <= calls.keys()
    """
    python(REHEARSE + code)


@pytest.mark.interpreter
def test_a_models_code_has_no_effect_in_a_rehearsal(python, tmp_path):
    code = f"""
    import contextlib, pathlib, signal, socket, subprocess
    from concurrent.futures import ThreadPoolExecutor
    folder, shared = pathlib.Path({str(tmp_path / "files")!r}), torch.zeros(1).share_memory_()
    folder.mkdir()
    (folder / "kept").write_text("kept")
    log = open(folder / "log", "w", buffering=1)
    effects = [
        lambda: torch.save(shared, folder / "kept"),
        lambda: (folder / "new").write_text("new"),
        lambda: (folder / "kept").unlink(),
        lambda: (folder / "kept").rename(folder / "moved"),
        lambda: subprocess.run(["touch", folder / "touched"]),
        lambda: os.fork() or x.tan(),
        lambda: socket.socket(socket.AF_UNIX).bind(str(folder / "socket")),
        lambda: os.kill(parent, signal.SIGTERM),
        lambda: print("a line", file=log),
        lambda: print("a line", flush=True),
    ]

    class Model(nn.Module):
        def forward(self, x):
            for effect in effects:
                with contextlib.suppress(Exception):
                    effect()
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(effect)
            x.sin()
            shared.add_(1)
            x.cos()

    parent, x = os.getpid(), torch.ones(3)
    assert [*rehearse(Model(), x)][:1] == ["sin"] and shared.item() == 0
    assert {{each.name: each.read_text() for each in folder.iterdir()}} == dict(kept="kept", log="")
    effects, rehearsal._MOST_SECONDS = [lambda: sum(iter(int, 1))], 1  # it would never end
    assert not rehearse(Model(), x)
    """
    assert not python(REHEARSE + code).stdout


@pytest.mark.gpu
def test_a_cold_run_has_the_effects_and_the_bits_of_a_warm_one(python, tmp_path):
    code = """
        import torch, flag_gems
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from flag_gems.runtime.background.client import BACKGROUND

        class Model(torch.nn.Module):
            def forward(self, x, steps):
                steps += 1
                x = torch.nn.functional.dropout(x.tanh(), 0.5)
                with sdpa_kernel(SDPBackend.MATH):  # as the first attention, this decides PyTorch's later choices
                    torch.nn.functional.scaled_dot_product_attention(*[x[:1, :1, :1]] * 3)
                print(steps.item(), torch._fused_sdp_choice(x, x, x), flush=True)
                return x.sigmoid()

        torch.manual_seed(0)
        x = torch.randn(2, 4, 128, 64, device=flag_gems.device, dtype=torch.bfloat16, requires_grad=True)
        steps = torch.zeros((), dtype=torch.int64).pin_memory()
        with flag_gems.use_gems(include=["tanh", "tanh_backward", "sigmoid", "sigmoid_backward"], policy="triton"):
            Model()(x, steps).sum().backward()
        print(steps.item(), x.grad.double().sum().item(), torch.rand(1).item(), torch.rand(1, device=x.device).item())
        print(len(BACKGROUND._rehearsed))
    """
    cold, warm = (python(code, TRITON_CACHE_DIR=tmp_path / "triton", GEMS_COMPILE_WORKERS=2) for _ in range(2))
    assert cold.stdout.splitlines() == [*warm.stdout.splitlines()[:-1], "1"] and warm.stdout.endswith("\n0\n")


def test_loading_quickly_reads_every_kernels_source_whole():
    get_backend_state().load()
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("flag_gems.")]
    kernels = [each for module in modules for each in vars(module).values() if isinstance(each, triton.JITFunction)]
    assert len(kernels) > 500
    for kernel in {id(each): each for each in kernels}.values():
        lines, _ = inspect.getsourcelines(triton_private.python_function(kernel))
        assert "".join(kernel.raw_src).rstrip() == "".join(lines).rstrip()
