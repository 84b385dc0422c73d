"""A vendor in a package of its own: scaffolded, installed, and run on a PrivateUse1 device."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from flag_gems.cli import main
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.observe.notices import KernelFailureWarning
from flag_gems.runtime.vendor import known_vendors

HERE = Path(__file__).parent

DRIVER = """
import torch

from flag_gems.vendors.interpreter.driver import InterpreterDriver


class AcmeDriver(InterpreterDriver):
    device_type = "acme"

    def target(self, index):
        return "v1"

    def current_device(self):
        return 0

    def allocate(self, shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device="acme")


make_driver = AcmeDriver
"""


def add_layers(package):
    """The architecture gets the scaffold's op and fused op again, for matrices. Both layers get more tuning data."""
    for name, tensor in (("ops/relu.py", "x"), ("fused/gated.py", "gate")):
        text = (
            (package / name)
            .read_text()
            .replace("acme_", "acme1_")
            .replace('vendor="acme"', 'vendor="acme", arch="acme1"')
        )
        file = package / "acme1" / name
        file.parent.mkdir()
        file.with_name("__init__.py").touch()
        file.write_text(text.replace("    out = ", f"    supported({tensor}.ndim == 2, 'not a matrix')\n    out = "))
    for folder, size, names in (
        (package, 2, ["elementwise_tiled", "conv"]),
        (package / "acme1", 1, ["elementwise_tiled"]),
    ):
        functions = "".join(f"{name!r}: {{'BLOCK': lambda args: {size}}}, " for name in names)
        (folder / "heuristics.py").write_text(f"HEURISTICS_CONFIGS = {{{functions}}}\n")
        (folder / "tune_configs.yaml").write_text("".join(f"{name}: [{{META: {{BLOCK: {size}}}}}]\n" for name in names))
    (package / "driver.py").write_text(DRIVER)
    descriptor = package / "descriptor.py"
    descriptor.write_text(descriptor.read_text().replace("fp64=True", "fp64=False").replace("ops=()", 'ops=("sin",)'))


SCRIPT = """
    import torch_acme
    import flag_gems_acme.ops  # a vendor's package may be the first to import flag_gems
    import pytest, torch, flag_gems
    from flag_gems.runtime import backend, get_heuristic_config, get_tuned_config
    from flag_gems.runtime.adapters import torch_private

    state = backend.get_backend_state()
    assert (state.vendor_name, state.vendor_source, state.arch) == ("acme", "torch.acme", None)
    assert flag_gems.get_vendor_infos()[0].name == "acme" and flag_gems.runtime.device.device_count == 1

    def launched(fn, *shape, dtype=torch.float32):
        x = torch.randn(shape, dtype=dtype)
        on_device = x.to("acme")
        state.driver.kernels.clear()
        torch.testing.assert_close(fn(on_device).cpu(), REFERENCES.get(fn, fn)(x))
        (kernel,) = state.driver.kernels.values()
        return kernel.variant

    def gated(x):
        return flag_gems.silu_and_mul(x, x)

    NAMES = "elementwise_tiled", "conv"
    REFERENCES = {gated: lambda x: torch.nn.functional.silu(x) * x}
    before = torch_private.dispatch_table("relu")
    with flag_gems.use_gems():
        cases = (dict(), (2, 3)), (dict(), (6,)), (dict(dtype=torch.float16), (2, 3))
        names = [launched(torch.relu, *shape, **options).name for options, shape in cases]
        assert names == ["gems_acme1_relu", "gems_acme_relu", "gems_relu_flat"], names
        assert state.layers == ["flag_gems_acme.acme1", "flag_gems_acme", "flag_gems.ops"]
        names = [launched(gated, *shape, **options).name for options, shape in cases]
        assert names == ["gems_acme1_silu_and_mul_flat", "gems_acme_silu_and_mul_flat", "gems_gated_silu_flat"], names

        variants = [launched(torch.neg, size) for size in (100, 1000, 5000)]
        assert [each.signature[each.kernel.arg_names.index("BLOCK")].value for each in variants] == [128, 256, 1024]
        assert [get_heuristic_config(name)["BLOCK"]({}) for name in NAMES] == [1, 2]
        assert [get_tuned_config(name)[0].kwargs.get("BLOCK") for name in NAMES] == [1, 2]
        assert "BLOCK_M" in get_tuned_config("matmul")[0].kwargs

        def step(device):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8), torch.nn.GELU()).to(device)
            (model(torch.randn(4, 8).to(device)).softmax(1) * 2.5 + 1).square().mean().backward()
            return [each.grad.cpu() for each in model.parameters()]

        torch.testing.assert_close(step("acme"), step("cpu"))

        # This device has no stock kernels to route to, or to fall back to.
        assert 0.4 < torch.rand(1000, device="acme").mean().item() < 0.6
        with pytest.raises(NotImplementedError, match=r"neg\\S* \\(dtype float64\\), and PyTorch has none"):
            torch.ones(2, dtype=torch.float64).to("acme").neg()
        assert "sin" not in flag_gems.all_registered_keys()
    assert torch_private.dispatch_table("relu") == before
"""


@pytest.mark.interpreter
def test_an_installed_vendors_layers_win_in_order_on_a_private_use_device(tmp_path, python):
    project, site = tmp_path / "a project", tmp_path / "site"
    assert main(["new-vendor", "acme", "--folder", str(project)]) == 0
    add_layers(project / "flag_gems_acme")
    install = ["pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, project]
    subprocess.run([sys.executable, "-m", *install], check=True)
    path = os.pathsep.join([str(site), str(HERE), os.environ.get("PYTHONPATH", "")])
    python(SCRIPT, PYTHONPATH=path, GEMS_VENDOR=None, ARCH=None, GEMS_LAUNCHER=None, CUDA_VISIBLE_DEVICES="")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Scaffolds the vendor `beta`, replaces some of its files, and makes its entry point visible in this process."""

    def run(files, entry="flag_gems_beta.descriptor:VENDOR"):
        project = tmp_path / "beta"
        assert main(["new-vendor", "beta", "--device", "cpu", "--folder", str(project)]) == 0
        for name in ("ops/relu.py", "fused/gated.py"):  # they would stay in this process's registry
            (project / "flag_gems_beta" / name).unlink()
        for name, text in files.items():
            (project / "flag_gems_beta" / name).write_text(text)
        metadata = project / "beta-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: beta-package\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[flag_gems.vendors]\nbeta = {entry}\n")
        monkeypatch.syspath_prepend(project)
        importlib.invalidate_caches()
        known_vendors.cache_clear()

    yield run
    known_vendors.cache_clear()
    for name in [name for name in sys.modules if name.startswith("flag_gems_beta")]:
        del sys.modules[name]


def test_the_interpreter_borrows_an_installed_vendors_layers(install):
    install({})
    state = BackendState({"GEMS_VENDOR": "interpreter", "ARCH": "beta1"})
    assert state.layers == ["flag_gems_beta.beta1", "flag_gems_beta", "flag_gems.vendors.interpreter", "flag_gems.ops"]
    assert BackendState({"GEMS_VENDOR": "interpreter", "ARCH": "sm_80"}).arch == "ampere"


@pytest.mark.parametrize("name", ["driver", "maths", "heuristics"])
def test_a_broken_module_is_an_error(install, name):
    install({f"{name}.py": "import beta_sdk"})
    state = BackendState({"GEMS_VENDOR": "beta", "ARCH": "beta1"})
    with pytest.raises(ModuleNotFoundError, match="beta_sdk"):
        state.load()
        _ = state.driver


@pytest.mark.parametrize("name", ["ops/relu", "fused/gated", "beta1/__init__"])
def test_kernels_that_cannot_be_imported_are_left_out(install, name):
    install({f"{name}.py": "import beta_sdk", "ops/sound.py": ""})
    state = BackendState({"GEMS_VENDOR": "beta", "ARCH": "beta1"})
    with pytest.warns(KernelFailureWarning, match="more general kernels.*beta_sdk"):
        state.load()
    assert len(state.import_errors) == 1 and "flag_gems_beta.ops.sound" in sys.modules and state.planners("relu")


@pytest.mark.parametrize(
    "text, entry, reason",
    [
        ("import beta_sdk", "flag_gems_beta.descriptor", "beta_sdk"),
        ("VENDOR = {}", "flag_gems_beta.descriptor", "not a Vendor"),
        ("", "flag_gems.vendors.amd", "calls itself 'amd'"),
    ],
)
def test_a_broken_descriptor_names_its_package(install, text, entry, reason):
    install({"descriptor.py": text}, entry)
    with pytest.raises(ImportError, match=f"vendor 'beta'.*{reason}.*uninstall beta-package"):
        BackendState({})


@pytest.mark.parametrize(
    "arguments, reason",
    [
        (["../up"], "lower-case"),
        (["acme", "--device", 'a"; print(1)'], "--device"),
        (["acme", "--arch", "ops"], "--arch"),
        (["nn"], "every machine"),
        (["acme", "--folder", "."], "exists"),
    ],
)
def test_the_scaffold_refuses_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, reason):
    monkeypatch.chdir(tmp_path)
    assert main(["new-vendor", *arguments]) == 2
    assert reason in capsys.readouterr().err and not list(tmp_path.iterdir())
