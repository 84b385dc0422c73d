"""Write the package of a new vendor, ready for `pip install`."""

from __future__ import annotations

import argparse
import keyword
import re
import shlex
import tempfile
from pathlib import Path
from string import Template

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.vendor import known_vendors

_DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU"}  # any other device is PrivateUse1
_RESERVED = ("descriptor", "driver", "fused", "heuristics", "maths", "ops")  # modules of a vendor's package

_FILES = {
    "pyproject.toml": """\
[build-system]
requires = ["setuptools>=64"]
build-backend = "setuptools.build_meta"

[project]
name = "$package"
version = "0.1.0"
# Install flag_gems first. It is no dependency here, since `flag-gems` on PyPI is another project.

[project.entry-points."flag_gems.vendors"]
$name = "$package.descriptor:VENDOR"

[tool.setuptools.packages.find]
include = ["$package*"]

[tool.setuptools.package-data]
"*" = ["*.yaml", "*.cpp"]
""",
    "$package/__init__.py": '''\
"""The flag_gems vendor `$name`. Import nothing here: flag_gems imports this package while it is itself importing."""
''',
    "$package/descriptor.py": '''\
"""Every `import flag_gems` runs this, on any machine, so it must not touch the device."""

from flag_gems.extend import Limits, Vendor

VENDOR = Vendor(
    name="$name",
    package="$package",
    device_name="$device",
    dispatch_key="$key",
    status="declared only",
    archs={"$arch": r".+"},  # a pattern for the targets that the device reports
    torch_attribute="$attribute",  # detected wherever `torch.$attribute` exists
    torch_extension=$extension,
    device_query_cmd=None,  # or else wherever this command succeeds
    triton_extra_name=None,  # the math library, if Triton's backend does not choose one itself
    support_fp64=True,
    support_bf16=True,
    support_int64=True,
    limits=Limits(warps=None, programs=None, processors=None),
    unused_ops=(),
)
''',
    "$package/heuristics.yaml": """\
# Configs for every architecture of $name. The first rule that matches is used.
version: 1

elementwise:
  - {when: {numel: {max: 4096}}, use: {BLOCK: 256}}
""",
    "$package/ops/__init__.py": '"""The aten ops that differ. Every module here is imported."""\n',
    "$package/ops/relu.py": '''\
"""An example of a kernel of the vendor's own."""

import torch
import triton
import triton.language as tl

from flag_gems.extend import override, supported


@triton.jit
def gems_${name}_relu(out, x, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, index < n)
    tl.store(out + index, tl.where(value < 0, 0.0, value), index < n)


@override("relu", vendor="$name")
def relu(p, x):
    """Sees shapes, strides and dtypes, never data. What it does not support goes to the generic kernel."""
    supported(x.dtype is torch.float32 and x.is_contiguous() and x.numel < 2**30, "not a plain float32 tensor")
    out = p.output(x.shape, x.dtype)
    config = p.config("relu_kernel", dict(BLOCK=1024), numel=x.numel)
    p.launch(gems_${name}_relu, triton.cdiv(x.numel, config["BLOCK"]), out=out, x=x, n=x.numel, **config)
    return out
''',
    "$package/fused/__init__.py": '"""The fused ops that differ. Every module here is imported."""\n',
    "$package/fused/gated.py": '''\
"""An example of a fused op of the vendor's own. It is what `flag_gems.silu_and_mul` runs."""

import torch
import triton
import triton.language as tl

from flag_gems.extend import map_elements, override, supported


@triton.jit
def silu_and_mul(gate, up):
    return gate * tl.sigmoid(gate) * up


@override("flag_gems::gated", vendor="$name")
def gated(p, gate, up, activation, limit):
    supported(activation == "silu" and limit is None, "another activation")
    supported(gate.dtype is up.dtype is torch.float32 and gate.shape == up.shape, "not float32 of one shape")
    out = p.output(gate.shape, gate.dtype)
    map_elements(p, silu_and_mul, [out], [gate, up], label="${name}_silu_and_mul")
    return out
''',
    "$package/$arch/__init__.py": '''\
"""The architecture `$arch`. It may hold `ops`, `fused` and tuning data too, and is asked before the vendor."""
''',
    "$package/$arch/heuristics.yaml": """\
# Configs for $arch. Where no rule matches, the vendor's are tried.
version: 1

elementwise:
  - {when: {numel: {max: 128}}, use: {BLOCK: 128}}
""",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the vendor's, such as acme")
    parser.add_argument("--device", help="its device type in PyTorch; default: the name")
    parser.add_argument("--arch", help="its first architecture; default: the name followed by 1")
    parser.add_argument("--folder", type=Path, help="a new folder for the project; default: flag-gems-<name>")


def _identifier(text: str, what: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", text) or keyword.iskeyword(text):
        raise ValueError(f"{what} must be a word of lower-case letters, digits and underscores, not {text!r}")
    return text


def run(arguments: argparse.Namespace) -> int:
    name = _identifier(arguments.name, "the vendor's name")
    device, arch = (
        _identifier(arguments.device or name, "--device"),
        _identifier(arguments.arch or f"{name}1", "--arch"),
    )
    if arch in _RESERVED:
        raise ValueError(f"--arch cannot be {arch!r}, which is a module of every vendor")
    is_own_device = device not in _DISPATCH_KEYS
    attribute = device if is_own_device else name
    if hasattr(torch, attribute) and attribute != torch_private.private_use_name():
        raise ValueError(f"torch.{attribute} exists, so the vendor would be detected on every machine")
    # Under the package's own name, the folder would hide the package from a Python that is started beside it.
    folder = (arguments.folder or Path(f"flag-gems-{name}")).expanduser()
    if folder.exists():
        raise ValueError(f"{folder} exists already. Choose another with --folder")
    values = dict(name=name, package=f"flag_gems_{name}", device=device, arch=arch, attribute=attribute)
    values |= dict(
        key=_DISPATCH_KEYS.get(device, "PrivateUse1"), extension=f'"torch_{device}"' if is_own_device else "None"
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        project = Path(temporary, "project")
        for path, text in _FILES.items():
            file = project / Template(path).substitute(values)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(Template(text).substitute(values))
        project.rename(folder)
    print(f"Wrote {folder}." + (f" Once installed, it replaces the present {name}." if name in known_vendors() else ""))
    print(f"  pip install -e {shlex.quote(str(folder.resolve()))}")
    print(f"  GEMS_VENDOR=interpreter ARCH={arch} flag-gems demo    # its kernels and configs, without the device")
    print("  flag-gems info                                        # on the device")
    return 0
