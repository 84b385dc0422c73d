"""An outside package adds ops and a vendor, and imports nothing of ours but `flag_gems.extend`."""

import os
import re
import subprocess
import sys

import pytest

from flag_gems import extend
from flag_gems.cli import main

NEW_OPS = """
import triton
import triton.language as tl

from flag_gems.extend import FLOATS, op, pointwise, supported, valid


@triton.jit
def gems_axpy(out, x, y, a, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, a * tl.load(x + index, index < n) + tl.load(y + index, index < n), index < n)


@op("flag_gems::axpy(Tensor x, Tensor y, float a) -> Tensor", dtypes=FLOATS, reference=lambda x, y, a: a * x + y)
def axpy(p, x, y, a):
    valid(x.shape == y.shape, "the shapes differ")
    supported(x.is_contiguous() and y.is_contiguous(), "not contiguous")
    out = p.output(x.shape, x.dtype)
    p.launch(gems_axpy, triton.cdiv(x.numel, 64), out=out, x=x, y=y, a=a, n=x.numel, BLOCK=64)
    return out


@pointwise("_conj_physical", dtypes=FLOATS)
@triton.jit
def conjugate_of_real(x):
    return x
"""

DRIVER = """
from flag_gems.extend import TritonDriver


class GammaDriver(TritonDriver):
    def target(self, index):
        return "v1"


def make_driver():
    return GammaDriver("cpu")
"""

WITH_ITS_KERNELS = """
    import torch, flag_gems

    x, y = torch.randn(2, 10, 10)
    with flag_gems.enable():
        results = x.relu(), torch.ops.aten._conj_physical(x), torch.ops.flag_gems.axpy(x, y, 2.0)
        strided = torch.ops.flag_gems.axpy(x.t(), y, 2.0)
    torch.testing.assert_close((*results, strided), (x.relu(), x, 2 * x + y, 2 * x.t() + y))
    kernels = {each.variant.name for each in flag_gems.runtime.backend.get_backend_state().driver.kernels.values()}
    assert {"gems_gamma_relu", "gems_axpy"} <= kernels, kernels
    counts = flag_gems.stats()
    assert counts["_conj_physical"].triton == counts["flag_gems::axpy"].triton == counts["flag_gems::axpy"].stock == 1
"""

AS_THE_VENDOR = """
    import flag_gems
    from flag_gems.extend import Driver

    driver = flag_gems.runtime.backend.get_backend_state().driver
    assert flag_gems.vendor_name == "gamma" and isinstance(driver, Driver) and driver.target(0) == "v1"
"""


@pytest.mark.interpreter
def test_an_installed_package_adds_ops_and_a_vendor(tmp_path, python):
    project, site = tmp_path / "project", tmp_path / "site"
    assert main(["new-vendor", "gamma", "--device", "cpu", "--folder", str(project)]) == 0
    (project / "flag_gems_gamma/ops/new_ops.py").write_text(NEW_OPS)
    (project / "flag_gems_gamma/driver.py").write_text(DRIVER)
    sources = "\n".join(file.read_text() for file in project.rglob("*.py"))
    assert set(re.findall(r"^(?:from|import) (flag_gems\S*)", sources, re.M)) == {"flag_gems.extend"}
    install = ["pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, project]
    subprocess.run([sys.executable, "-m", *install], check=True)
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    python(WITH_ITS_KERNELS, PYTHONPATH=path, GEMS_VENDOR="interpreter", ARCH="gamma1")
    python(AS_THE_VENDOR, PYTHONPATH=path, GEMS_VENDOR="gamma", ARCH=None)


def test_every_name_loads_and_a_wrong_one_lists_them():
    assert all(getattr(extend, name) is not None for name in extend.__all__)
    with pytest.raises(AttributeError, match="PlanBuilder"):
        _ = extend.Planner
