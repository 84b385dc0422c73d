import threading

import pytest
import torch

import flag_gems
from flag_gems.cli.run import Switch
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs.rules import Rule
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.observe import notices
from flag_gems.runtime.observe.notices import GemsWarning
from flag_gems.runtime.planning import ambient

pytestmark = pytest.mark.filterwarnings("error")


def is_on(key="neg"):
    return key in flag_gems.all_registered_keys()


def negations(device):
    flag_gems.reset_stats()
    torch.ones(3, device=device).neg()
    return flag_gems.stats()["neg"].triton if "neg" in flag_gems.stats() else 0


def test_a_plain_call_lasts_until_disable(device, capfd):
    get_overrides()
    capfd.readouterr()
    flag_gems.enable()
    flag_gems.enable()
    assert negations(device) == 1
    flag_gems.disable()
    flag_gems.disable()
    assert negations(device) == 0 and flag_gems.all_registered_ops() == []
    assert capfd.readouterr() == ("", "")


def test_scopes_nest_and_restore_the_dispatcher_exactly():
    before = torch_private.dispatch_table("neg")
    with flag_gems.enable(policy="triton"):
        with pytest.raises(KeyError), flag_gems.use_gems(exclude=["neg"], policy="strict"):
            assert not is_on() and is_on("add.Tensor") and ambient.policy == "strict"
            with flag_gems.only_enable(include=["neg"]):
                assert is_on() and not is_on("add.Tensor")
                raise KeyError
        assert is_on() and is_on("add.Tensor") and ambient.policy == "triton"
        with flag_gems.disable():
            assert not is_on()
        assert is_on()
    assert torch_private.dispatch_table("neg") == before


def test_a_block_inside_a_plain_call_returns_to_it():
    flag_gems.only_enable(include=["neg"])
    with flag_gems.enable():
        flag_gems.disable()
    assert is_on() and not is_on("add.Tensor")


def test_use_gems_acts_on_entry_and_can_be_reused():
    scope = flag_gems.use_gems(include=["neg"])
    assert not is_on()
    for _ in range(2):
        with scope as value, scope:
            assert value is None and is_on()
        assert not is_on()


def test_blocks_may_end_out_of_order():
    first, second = flag_gems.use_gems(include=["neg"]), flag_gems.use_gems(include=["abs"])
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_on("abs")
    second.__exit__(None, None, None)
    assert flag_gems.all_registered_keys() == []


def test_bad_arguments_change_nothing(monkeypatch):
    with pytest.raises(ValueError, match="fastest, triton, strict"):
        flag_gems.enable(policy="fast")
    with pytest.raises(TypeError, match="by keyword"):
        flag_gems.enable(["mm"])
    with pytest.raises(TypeError, match="registrar"):
        flag_gems.enable(registrar=dict)
    monkeypatch.setenv("GEMS_POLICY", "slow")
    with pytest.raises(ValueError, match="GEMS_POLICY='slow'"):
        flag_gems.enable()
    assert not is_on()


def test_the_policy_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("GEMS_POLICY", "Strict")
    with flag_gems.enable():
        assert ambient.policy == "strict"


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_anothers_override_serves_declines_and_comes_back(device):
    x, z = torch.ones(3, device=device), torch.ones(3, device=device, dtype=torch.complex64)
    remove = torch_private.register_kernel("neg", lambda tensor: tensor.clone(), get_overrides().dispatch_key)
    try:
        with flag_gems.only_enable(include=["neg"]):
            assert x.neg()[0] == -1 and z.neg()[0] == 1
        assert x.neg()[0] == 1
    finally:
        remove()
    assert x.neg()[0] == -1


def test_leaving_a_block_while_other_threads_are_inside_ops(device):
    x, z = torch.ones(8, device=device), torch.ones(8, device=device, dtype=torch.complex64)
    done, failures = threading.Event(), []

    def work():
        try:
            while not done.is_set():
                assert (x * 2.5).tolist() == [2.5] * 8 and (z * 2.5).tolist() == [2.5] * 8
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(60 if device == "cpu" else 600):
        with flag_gems.only_enable(include=["mul.Tensor"]):
            assert (x * 2).tolist() == [2] * 8
    done.set()
    for thread in threads:
        thread.join()
    assert not failures


@pytest.mark.parametrize("once, lines", [(False, 3), (True, 2)])
def test_record(device, tmp_path, once, lines):
    path, x = tmp_path / "new" / "ops.log", torch.ones(3, device=device)
    z = x.to(torch.complex64)
    with flag_gems.only_enable(include=["neg"], record=True, once=once, path=path):
        x.neg(), z.neg()
        with flag_gems.use_gems(include=["neg"]):
            x.neg()
    with flag_gems.only_enable(include=["neg"]):
        x.neg()
    logged = path.read_text().splitlines()
    assert len(logged) == lines
    assert logged[0] == "[DEBUG] flag_gems.ops.pointwise.neg: GEMS NEG (neg)"
    assert logged[1].endswith("STOCK NEG (neg): dtype complex64")


def test_a_log_survives_another_entry_and_an_inner_scope(device, tmp_path):
    path, x = tmp_path / "ops.log", torch.ones(3, device=device)
    path.write_text("from an earlier run\n")
    scope = flag_gems.use_gems(include=["neg"], record=True, path=path)
    for _ in range(2):
        with scope:
            x.neg()
            with flag_gems.use_gems(include=["neg"], record=True, path=path):
                x.neg()
    assert ["GEMS NEG" in line for line in path.read_text().splitlines()] == [True] * 4


@pytest.mark.parametrize("selectors", [(None, "neg"), ("abs", None)])
def test_a_script_cannot_enable_what_its_command_left_out(selectors):
    Switch(*selectors, "triton").turn_on()
    assert is_on("abs") and not is_on()
    flag_gems.disable()
    flag_gems.enable()
    assert is_on("abs") and not is_on() and ambient.policy == "triton"
    notices._given.discard("overruled neg")
    with pytest.warns(GemsWarning, match="flag-gems run.*neg"), flag_gems.use_gems(include=["neg"]):
        assert not is_on()


def test_record_makes_its_default_folder(device, tmp_path, monkeypatch):
    get_overrides()
    monkeypatch.setenv("HOME", str(tmp_path))
    flag_gems.setup_flaggems_logging()
    flag_gems.neg(torch.ones(3, device=device))
    flag_gems.setup_flaggems_logging(record=False)
    assert "GEMS NEG" in (tmp_path / ".flaggems" / "oplist.log").read_text()


def test_stats(device):
    x = torch.ones(3, device=device)
    z = x.to(torch.complex64)
    with flag_gems.only_enable(include=["neg"]):
        x.neg(), x.neg(), z.neg()
    counts = flag_gems.stats()
    assert list(counts) == ["neg"]
    assert (counts["neg"].triton, counts["neg"].stock, counts["neg"].reasons) == (2, 1, {"dtype complex64": 1})
    assert str(counts).splitlines()[1].split() == ["neg", "2", "1", "dtype", "complex64", "(1)"]
    flag_gems.reset_stats()
    assert not flag_gems.stats()


def test_a_typo_names_the_nearest_match():
    with pytest.warns(GemsWarning, match="'sofmax'.*'softmax'"), flag_gems.use_gems(include=["neg", "sofmax"]):
        assert is_on()


def test_enable_does_not_import_the_compiler(python):
    python("import sys, flag_gems; flag_gems.enable(); assert 'torch._dynamo' not in sys.modules")


def test_a_python_op_that_is_always_routed_is_not_overridden(monkeypatch):
    monkeypatch.setitem(get_backend_state().tuning.routing, "nonzero", [Rule({}, {})])
    for policy in ("fastest", "triton"):
        with flag_gems.enable(policy=policy):
            assert is_on("nonzero") == (policy == "triton")
