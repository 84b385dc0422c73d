"""On a GPU that nobody has measured, compute-bound ops stay with stock until tuning sees them win."""

import json

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems import cli
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import BackendState, get_backend_state
from flag_gems.runtime.configs.store import Winner
from flag_gems.runtime.configs.tunable import current_store
from flag_gems.runtime.configs.unmeasured import UNMEASURED, is_compute_bound, stays_with_stock
from flag_gems.runtime.declare import DECLARED, schema_for
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.planner import Planning
from flag_gems.tuner import measuring

CLASS = "float32[128,128] float32[128,128]"
SCRIPT = "import torch, flag_gems\nx = torch.ones(80, 80, device=flag_gems.device)\nx @ x\n"


@pytest.fixture
def unmeasured(install):
    """Installs a new architecture's files, and none of this one's routing."""

    def put(files=None):
        install(files or {}).routing.clear()

    put()
    return put


def reasons_of_mm(device, size=80, policy="fastest"):
    x = torch.ones(size, size, device=device)
    flag_gems.reset_stats()
    with flag_gems.use_gems(policy=policy):
        result = x @ x
    assert result.eq(size).all()
    stats = flag_gems.stats()["mm"]
    assert stats.triton == (not stats.reasons)
    return stats.reasons


@pytest.mark.parametrize(
    "vendor, arch, is_on",
    [("nvidia", "hopper", True), ("nvidia", "ampere", False), ("nvidia", "sm_75", False), ("amd", "gfx942", False)]
    + [("interpreter", "", True), ("interpreter", "hopper", True), ("interpreter", "ampere", False)],
)
def test_which_architectures_are_measured(vendor, arch, is_on):
    assert BackendState({"GEMS_VENDOR": vendor, "ARCH": arch}).tuning.wins_everywhere is is_on


def test_which_ops_are_compute_bound():
    get_backend_state().load()
    names = {each.name for key, each in DECLARED.items() if is_compute_bound(key)}
    assert {"mm", "baddbmm", "grouped_mm", "scaled_mm", "convolution", "convolution_backward"} <= names
    assert is_compute_bound("_scaled_dot_product_flash_attention") and not names & {"add", "softmax"}


def test_compute_bound_ops_stay_with_stock(unmeasured, device):
    x = torch.ones(1, 2, 16, 16, device=device)
    flag_gems.reset_stats()
    with flag_gems.use_gems(policy="fastest"):
        F.conv2d(x, x[:, :, :3, :3]), F.scaled_dot_product_attention(x, x, x), torch.bmm(x[0], x[0]), x.neg()
    stats = flag_gems.stats()
    left = [key for key, each in stats.items() if each.reasons == {UNMEASURED: 1} and not each.triton]
    assert len(left) == 3 and {"convolution", "bmm"} < set(left) and stats["neg"].triton == 1


def test_other_policies_and_direct_calls_run_our_kernels(unmeasured, device):
    assert reasons_of_mm(device) == {UNMEASURED: 1}
    assert not reasons_of_mm(device, policy="triton")
    x = torch.ones(8, 8, device=device)
    flag_gems.reset_stats()
    with flag_gems.use_gems(include=[], policy="fastest"):
        flag_gems.mm(x, x)
    assert flag_gems.stats()["mm"].triton == 1


def test_a_device_without_a_stock_kernel_runs_ours(unmeasured, device, monkeypatch):
    monkeypatch.setattr(torch_private, "has_stock_kernel", lambda key, dispatch_key: False)
    x = torch.ones(8, 8, device=device)
    call = describe(schema_for("mm"), (x, x), flag_gems.device)
    with flag_gems.use_gems(include=[], policy="fastest"):
        assert Planning("mm", get_backend_state()).plan_or_raise(call).launches
        assert not stays_with_stock("matmul", x.device)


@pytest.mark.parametrize("stock, reasons", [(False, {}), (None, {}), (True, {"stock is faster": 1})])
def test_a_stored_result_decides_for_its_class(unmeasured, device, stock, reasons):
    """The first release stored no verdict for a call that it tuned and did not lose."""
    current_store().add([Winner("mm", CLASS, {}, {"matmul": {"num_stages": 2}}, stock)])
    assert reasons_of_mm(device) == reasons
    assert reasons_of_mm(device, 16) == {UNMEASURED: 1}
    with flag_gems.use_gems(include=[], policy="fastest"):
        where = torch.ones(1, device=device).device
        assert stays_with_stock("matmul", where) is bool(stock)
        assert stays_with_stock("attention", where) and stays_with_stock("grouped_mm", where)


def test_a_win_against_the_blas_does_not_turn_on_convolution(unmeasured, device):
    unmeasured({"wins.yaml": json.dumps({name: [{"when": {}}] for name in ("matmul", "matmul_persistent")})})
    assert not reasons_of_mm(device)
    x, weight = (torch.ones(shape, device=device, dtype=torch.half) for shape in ((1, 128, 9, 9), (128, 128, 1, 1)))
    with flag_gems.use_gems(policy="fastest"):
        F.conv2d(x, weight)
    assert flag_gems.stats()["convolution"].reasons == {UNMEASURED: 1}


@pytest.mark.parametrize("stock_seconds, reasons", [(2.0, {}), (1.0, {"stock is faster": 1})])
def test_tuning_turns_on_only_a_win(unmeasured, restart, device, tmp_path, monkeypatch, stock_seconds, reasons):
    if flag_gems.device != "cpu" or get_overrides().launcher.name != "python":
        pytest.skip("tuning forks, so it needs the interpreter and the Python replay")
    unmeasured({"tune_configs.yaml": "matmul: []"})
    clock = {"ours": 1.0, "stock": stock_seconds}
    monkeypatch.setattr(measuring, "time_all", lambda sides, *_, **__: {name: clock.get(name, 1) for name in sides})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    assert cli.main(["tune", "mm", "script.py", "--measurements", "timings"]) == 0
    restart()
    assert reasons_of_mm(device) == reasons

    (tmp_path / "rules").mkdir()
    assert cli.main(["tune", "--measurements", "timings", "--export", "rules"]) == 0
    unmeasured({each.name: each.read_text() for each in (tmp_path / "rules").iterdir()})
    current_store().winners.clear()
    assert reasons_of_mm(device) == ({UNMEASURED: 1} if reasons else {})
    assert reasons_of_mm(device, 136) == {UNMEASURED: 1}
