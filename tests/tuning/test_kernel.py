import dataclasses

import pytest
import torch

import flag_gems
from flag_gems.runtime.backend import BackendState, get_backend_state
from flag_gems.runtime.configs import tunable
from flag_gems.runtime.configs.op_kernel import OpKernel
from flag_gems.runtime.observe.notices import GemsWarning


class AddOne(flag_gems.Kernel):
    """In place. A BLOCK of 3 misses an element, and one of 5 cannot run."""

    default_config = {"BLOCK": 1, "num_warps": 4}
    autotune_configs = [{"BLOCK": 2}, {"BLOCK": 4}]
    running = None

    def __init__(self, n=1000, config=None, tune=False):
        super().__init__()
        self.n = n
        self.sample = torch.zeros(n, device=flag_gems.device)
        self.init_config(config, tune)

    def tuning_inputs(self):
        torch.rand(1, device=flag_gems.device)
        return (self.sample,)

    def forward(self, x):
        AddOne.running = self.config
        if self.config["BLOCK"] == 5:
            raise RuntimeError("out of resources")
        x[self.config["BLOCK"] == 3 :] += 1


def variant(**attributes):
    return type("AddOne", (AddOne,), attributes)


@pytest.fixture
def clock(monkeypatch):
    """Odd blocks above 1 are the fastest, and then large ones."""

    def milliseconds(run, warmup, rep):
        run()
        block = AddOne.running["BLOCK"]
        return 0 if block in (3, 5) else 1 / block / AddOne.running["num_warps"]

    monkeypatch.setattr(tunable, "milliseconds", milliseconds)


def test_a_partial_config_merges_over_the_default():
    assert AddOne().config == AddOne.default_config
    assert AddOne(config={"BLOCK": 8}).config == {"BLOCK": 8, "num_warps": 4}


def test_an_unknown_key_is_an_error():
    with pytest.raises(ValueError, match="unknown key 'block' in config. Did you mean 'BLOCK'"):
        AddOne(config={"block": 8})
    with pytest.raises(ValueError, match="unknown key 'X' in autotune_configs"):
        variant(autotune_configs=[{"X": 1}])(tune=True)


def test_tuning_without_a_space_warns_and_uses_the_config():
    with pytest.warns(GemsWarning, match="no autotune_configs"):
        assert variant(autotune_configs=None)(config={"BLOCK": 8}, tune=True).config["BLOCK"] == 8


def test_tuning_with_a_config_warns_and_tunes(clock):
    with pytest.warns(GemsWarning, match="ignoring the config"):
        assert AddOne(config={"BLOCK": 8}, tune=True).config["BLOCK"] == 4


def test_a_generator_serves_as_the_space_of_every_instance(clock):
    kernel = variant(autotune_configs=({"BLOCK": 2**power} for power in range(4)))
    assert [kernel(n, tune=True).config["BLOCK"] for n in (10, 1000)] == [8, 8]


def test_wrong_and_failing_configs_are_rejected(clock, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    with pytest.warns(GemsWarning, match="rejecting {'BLOCK': 3"):
        kernel = variant(autotune_configs=[{"BLOCK": each} for each in (2, 3, 5)])(tune=True)
    assert kernel.config["BLOCK"] == 2 and "out of resources" in capsys.readouterr().out


@pytest.mark.parametrize("wrap", [float, int, dataclasses.make_dataclass("Result", ["total"])])
def test_a_result_that_is_no_tensor_is_checked_too(clock, wrap):
    def forward(self, x):
        AddOne.running = self.config
        return wrap(x.sum() + (self.config["BLOCK"] == 3))

    with pytest.warns(GemsWarning, match="rejecting {'BLOCK': 3"):
        kernel = variant(forward=forward, autotune_configs=[{"BLOCK": 2}, {"BLOCK": 3}])(tune=True)
    assert kernel.config["BLOCK"] == 2


def test_tuning_leaves_inputs_and_generators_alone(device):
    torch.manual_seed(1)
    expected = torch.rand(1, device=device)
    torch.manual_seed(1)
    kernel = AddOne()
    assert kernel.autotune(warmup=0, rep=1) == kernel.config
    assert not kernel.sample.any() and torch.rand(1, device=device) == expected


def test_later_instances_use_the_result(clock, restart):
    AddOne(tune=True)
    restart()
    assert [each.config["BLOCK"] for each in (AddOne(), AddOne(n=7), AddOne(config={}))] == [4, 1, 1]
    assert variant(default_config={"TILE": 1})().config == {"TILE": 1}


def test_yaml_gives_heuristics_and_spaces_and_flagtune_widens_them(install, clock):
    heuristics = "add_one: [{when: {n: {min: 2000}}, use: {BLOCK: 64}}]"
    install({"heuristics.yaml": heuristics, "tune_configs.yaml": "add_one: [{META: {BLOCK: 16}}]"})
    kind = variant(autotune_configs=None)
    assert [kind(n).config["BLOCK"] for n in (1999, 2000)] == [1, 64]
    assert kind(tune=True).config == {"BLOCK": 16, "num_warps": 4}
    flag_gems.flagtune(include=["add_one"])
    assert kind(tune=True).config == {"BLOCK": 16, "num_warps": 8}


def test_without_the_hook_there_is_nothing_to_tune_on():
    with pytest.raises(NotImplementedError, match="tuning_inputs"):
        variant(tuning_inputs=flag_gems.Kernel.tuning_inputs)(tune=True)


def test_an_unsupported_architecture_is_refused_by_name(monkeypatch):
    state = BackendState({"GEMS_VENDOR": "nvidia", "ARCH": "ampere"})
    monkeypatch.setattr(tunable, "get_backend_state", lambda: state)
    for archs in (["Ampere"], [80, 90], ["sm_80"], ["nvidia"]):
        assert variant(supported_archs=archs)(config={}).config
    with pytest.raises(ValueError, match="AddOne is not supported on nvidia ampere, only on hopper, 100, gfx942"):
        variant(supported_archs=["hopper", 100, "gfx942"])()


def test_an_op_of_ours_shares_its_yaml_and_its_store(install, restart, monkeypatch, device):
    tuning = install({"tune_configs.yaml": "elementwise: [{META: {BLOCK: 4096}}]"})
    x = torch.randn(100_000, device=device)
    kernel = OpKernel("neg", x, config={"BLOCK": 2048})
    assert kernel.name == "elementwise" and torch.equal(kernel(x), -x)
    with pytest.raises(ValueError, match="unknown key"):
        OpKernel("neg", x, config={"TILE": 1})
    with pytest.raises(ValueError, match="not an overload"):
        OpKernel("linear", x)

    monkeypatch.setattr(tunable, "milliseconds", lambda *_: 1 / kernel.config["BLOCK"])
    assert kernel.autotune()["BLOCK"] == 4096
    restart()
    assert OpKernel("neg", x).config["BLOCK"] == 4096
    monkeypatch.setattr(get_backend_state().tuning, "consulted", [])
    with flag_gems.use_gems():
        x.neg()
    assert tuning.consulted[-1][2]["BLOCK"] == 4096
