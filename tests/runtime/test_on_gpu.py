"""What only a real device shows."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.runtime.adapters import torch_private

pytestmark = pytest.mark.gpu


def network(x, weight):
    return F.softmax(F.layer_norm(F.silu(x @ weight) * 0.5, weight.shape[1:]), -1).sum(0)


def operands(rows):
    return torch.randn(rows, 256, device="cuda").bfloat16(), torch.randn(256, 256, device="cuda").bfloat16() / 16


def assert_close(ours, stock):
    assert (ours.float() - stock.float()).norm() <= 0.02 * stock.float().norm()


def test_kernels_run_on_the_current_stream():
    x, side = torch.zeros(4096, device="cuda"), torch.cuda.Stream()
    with flag_gems.only_enable(include=["add"], policy="strict"):
        x + 1
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch_private.spin_device(200_000_000)
            x.fill_(5)  # stock's, so it waits for the spin; an add on any other stream would come first
            result = x + 1
    side.synchronize()
    assert result.unique().tolist() == [6]


@pytest.mark.parametrize("is_warm", [False, True])
def test_graph_capture(is_warm):
    x, weight = operands(777 if is_warm else 1001)
    network(x, weight)
    graph = torch.cuda.CUDAGraph()
    with flag_gems.enable(policy="strict"):
        if is_warm:
            network(x, weight)
        with torch.cuda.graph(graph):
            result = network(x, weight)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(result, network(x, weight))


def test_threads_and_the_autograd_thread():
    def gradient(x, weight):
        weight = weight.clone().requires_grad_()
        return torch.autograd.grad(network(x, weight).square().sum(), weight)[0]

    problems = [operands(rows) for rows in (64, 65, 300, 512) * 4]
    expected = [gradient(*each) for each in problems]
    with flag_gems.enable(policy="strict"), concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: gradient(*each), problems))
    for ours, stock in zip(results, expected):
        assert (ours.float() - stock.float()).norm() <= 0.1 * stock.float().norm()
    assert flag_gems.stats()["_softmax_backward_data"].triton == len(problems)


def test_the_profiler_shows_our_kernels_under_their_ops():
    x, weight = operands(64)
    with flag_gems.enable(policy="strict"):
        network(x, weight)
        with torch.profiler.profile() as profile:
            network(x, weight)
            torch.cuda.synchronize()
    kernels = {event.name: [each.name for each in event.kernels] for event in profile.events() if event.kernels}
    assert {"aten::mm", "aten::silu", "aten::_softmax"} <= set(kernels)
    assert all(name.startswith("gems_") for names in kernels.values() for name in names)


def test_no_host_synchronisation():
    x, weight = operands(64)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with flag_gems.enable(policy="strict"):
            result = network(x * torch.tensor(1.0), weight)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(result, network(x, weight))


@pytest.mark.skipif(
    flag_gems.runtime.device.device_count < 2, reason="needs two GPUs; test_native.py records the guard"
)
def test_a_tensor_on_another_device():
    x = torch.ones(4, device="cuda:1")
    with flag_gems.enable(policy="strict"):
        assert (x + 1).device == x.device and (x + 1).tolist() == [2] * 4 and torch.cuda.current_device() == 0


LARGE = {
    "add": lambda x: x + x[0],
    "transposing copy": lambda x: x.t().contiguous(),
    "sum of rows": lambda x: x.sum(1, dtype=torch.float32),
    "sum of columns": lambda x: x.sum(0, dtype=torch.float32),
    "argmax": lambda x: x.argmax(1),
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "cat": lambda x: torch.cat([x[:, :512], x[:, 512:]], 1),
    "embedding": lambda x: F.embedding(torch.tensor([0, len(x) - 1], device="cuda", dtype=torch.int32), x),
    "cumsum": lambda x: x.cumsum(1, dtype=torch.float32),
    "mm": lambda x: x @ x[:64].t(),
}


def test_offsets_past_2_to_the_31():
    x = torch.randn(2**21 + 70, 1024, device="cuda", dtype=torch.bfloat16)
    for name, function in LARGE.items():
        with flag_gems.enable(policy="strict"):
            ours = function(x)[-64:].clone()
        stock = function(x)[-64:].clone()
        assert (ours.float() - stock.float()).norm() <= 0.02 * stock.float().norm(), name
    torch.cuda.empty_cache()


def test_a_child_forked_after_import_can_use_the_gpu(python):
    code = """
        import os, torch, flag_gems
        assert flag_gems.runtime.backend.get_backend_state().vendor_source == "NVML"
        flag_gems.enable()
        if (child := os.fork()) == 0:
            works = (torch.ones(3, device="cuda") + 1).tolist() == [2] * 3 and flag_gems.stats()["add.Tensor"].triton
            os._exit(0 if works else 1)
        assert os.waitpid(child, 0)[1] == 0
    """
    python(code, GEMS_VENDOR=None)


def test_an_index_out_of_range_trips_an_assert(python):
    code = """
        import os, pytest, torch, flag_gems
        weight, far = torch.ones(4, 8, device="cuda"), torch.tensor([4], device="cuda")
        flag_gems.enable(policy="strict")
        with pytest.raises(RuntimeError, match="device-side assert"):
            torch.embedding(weight, far).cpu()
        os._exit(0)
    """
    python(code)


def test_a_damaged_triton_cache(python, tmp_path):
    code = """
        import os, pathlib, torch, flag_gems
        from flag_gems.runtime.backend import get_backend_state
        from flag_gems.runtime.dispatch.overrides import get_overrides
        x = torch.ones(8, device="cuda")
        flag_gems.enable(policy="strict")
        for pattern, function in (("flat.cubin", torch.neg), ("flat.json", torch.abs)):
            expected = function(x).tolist()
            for file in pathlib.Path(os.environ["TRITON_CACHE_DIR"]).rglob(pattern):
                file.write_bytes(file.read_bytes()[:500])
            get_backend_state().driver.kernels.clear()
            get_overrides().forget_plans()
            assert function(x).tolist() == expected
    """
    assert "cache is unusable" in python(code, TRITON_CACHE_DIR=tmp_path / "triton").stderr
