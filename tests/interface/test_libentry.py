"""Kernels in FlagGems' style run unchanged."""

import pytest
import torch
import triton
import triton.language as tl

from flag_gems import runtime
from flag_gems.runtime import torch_device_fn
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs import store
from flag_gems.utils import broadcastable, broadcastable_to, dim_compress, libentry, libtuner, tl_extra_shim
from flag_gems.utils import triton_lang_extension as tle

CONFIGS = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(get_backend_state().tuning, "stores", {})


@triton.jit
def add_tanh(x, n, scale, BLOCK: tl.constexpr):
    at = tle.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0.0)
    tl.store(x + at, values + scale * tl_extra_shim.tanh(values), at < n)


def check(kernel, n, device):
    x = torch.randn(n, device=device)
    expected = x + 0.5 * x.tanh()
    with torch_device_fn.device(x.device):
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, n, scale=0.5)
    torch.testing.assert_close(x, expected)  # the kernel works in place, so a second run on `x` would show


@pytest.mark.parametrize("triton_caches", ["0", "1"])
def test_tunes_once_on_copies_and_reads_the_store_later(triton_caches, device, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_AUTOTUNING", triton_caches)
    timed = []

    def second_is_fastest(launch, quantiles):
        timed.append(launch())
        return [float(len(timed) % 3 != 2)] * 3

    def make(configs=CONFIGS):
        return libentry()(libtuner(configs, ["n"], strategy=["log"], do_bench=second_is_fastest)(add_tanh))

    kernel = make()
    for n, count in ((100, 3), (120, 3), (200, 6)):
        check(kernel, n, device)
        assert len(timed) == count and kernel.best_config is CONFIGS[1]
    get_backend_state().tuning.stores.clear()  # as in a new process
    check(kernel := make(), 90, device)
    assert len(timed) == 6 and kernel.best_config is CONFIGS[1]
    check(make(CONFIGS[::-1]), 90, device)
    assert len(timed) == 9


def test_pruning_and_a_configs_hook(device):
    seen = []
    configs = [*CONFIGS, triton.Config({"BLOCK": 256}, pre_hook=lambda args: seen.append(args["BLOCK"]))]
    prune = dict(early_config_prune=lambda configs, args, **kwargs: configs[-1:])
    check(libtuner(configs, ["n"], prune, warmup=0, rep=1)(add_tanh), 100, device)
    assert set(seen) == {256}


@pytest.mark.parametrize(
    "decorator",
    [
        triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])}),
        triton.autotune(CONFIGS, ["n"], restore_value=["x"]),
        libtuner(CONFIGS, ["n"], warmup=0, rep=1, strategy="align32", flagtune_op_name="add"),
    ],
    ids=["heuristics", "autotune", "libtuner"],
)
def test_libentry_goes_above_any_decorator(decorator, device):
    check(libentry()(decorator(add_tanh)), 100, device)


@pytest.mark.gpu
def test_a_first_launch_inside_a_graph_capture(device):
    kernel, x = libtuner(CONFIGS, ["n"])(add_tanh), torch.ones(100, device=device)
    check(libtuner(CONFIGS[:1], ["n"])(add_tanh), 100, device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[(4,)](x, 100, 0.5)
    graph.replay()
    torch.testing.assert_close(x, 1 + 0.5 * torch.ones_like(x).tanh())
    assert not kernel.cache


def test_the_names_that_flaggems_kernels_share(device):
    @libentry()
    @libtuner(runtime.get_tuned_config("naive_reduction"), ["M", "N"], warmup=0, rep=1)
    @triton.heuristics(runtime.get_heuristic_config("softmax_inner"))
    @triton.jit
    def row_sums(
        out, x, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TILE_N: tl.constexpr, ONE_TILE_PER_CTA: tl.constexpr
    ):
        tl.static_assert(ONE_TILE_PER_CTA and TILE_N <= BLOCK_N)
        row, col = tle.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, TILE_N)[None, :]
        tl.store(
            out + row, tl.sum(tl.load(x + row[:, None] * N + col, (row < M)[:, None] & (col < N), 0.0), 1), row < M
        )

    x, out = torch.randn(10, 3, device=device), torch.empty(3, device=device)
    row_sums[lambda meta: (triton.cdiv(3, meta["BLOCK_M"]),)](out, dim_compress(x, 0), 3, 10)
    torch.testing.assert_close(out, x.sum(0))
    assert broadcastable((3, 1), (5, 1, 4)) and not broadcastable_to((3, 1), (1, 4)) and broadcastable_to((), (2,))


def test_a_folder_of_ones_own_comes_first(tmp_path, monkeypatch):
    (tmp_path / "tune_configs.yaml").write_text("mm:\n  - META: {TILE: 7}\n    num_warps: 2\n")
    (tmp_path / "heuristics_config_utils.py").write_text(
        "def twice(args):\n    return FACTOR * args['n']\nFACTOR = 2\nHEURISTICS_CONFIGS = {'mine': {'B': twice}}\n"
    )
    monkeypatch.setenv("GEMS_CONFIG_DIR", str(tmp_path))
    assert [(each.kwargs, each.num_warps) for each in runtime.get_tuned_config("mm")] == [({"TILE": 7}, 2)]
    assert runtime.get_heuristic_config("mine")["B"]({"n": 4}) == 8
    assert runtime.get_tuned_config("bmm") and runtime.get_tuned_config("unknown") == []
    monkeypatch.setenv("GEMS_CONFIG_DIR", str(tmp_path / "typo"))
    with pytest.raises(NotADirectoryError, match="GEMS_CONFIG_DIR"):
        runtime.get_tuned_config("mm")


def test_an_unknown_name_says_where_its_entries_go(device):
    with pytest.raises(ValueError, match="GEMS_CONFIG_DIR"):
        libentry()(triton.heuristics(runtime.get_heuristic_config("unknown"))(add_tanh))
    with pytest.raises(TypeError, match="BLOCK.*GEMS_CONFIG_DIR"):
        libtuner(runtime.get_tuned_config("unknown"), ["n"])(add_tanh)[(1,)](torch.ones(4, device=device), 4, 1.0)


@pytest.mark.parametrize("options", [dict(strategy="nearest"), dict(strategy=["log"] * 2), dict(policy="random")])
def test_bad_options_are_errors(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        libtuner(CONFIGS, ["n"], **options)(add_tanh)
