"""Users' .cc, .cu and .o files."""

import multiprocessing
import runpy
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import torch

import flag_gems
from flag_gems import KERNEL_REGISTRY, extern
from flag_gems.extern import toolchain

EXAMPLES = Path(__file__).parents[2] / "examples" / "extern"
FILL = """
#include <gems_extern.h>
#include "value.h"
GEMS_KERNEL(fill) {
  *static_cast<float*>(gems_output(call, 0)->data) = VALUE * FACTOR;
  return GEMS_DONE;
}
"""
# Reports what it was given. The structures are spelled out, as objects that were built for version 1 have them.
PROBE = Path(__file__).with_name("probe_version_1.cc")

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "extern"


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "my $(kernels); #1"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE 3")
    (folder / "fill.cc").write_text(FILL)
    return folder / "fill.cc"


def filled(files, flags="-DFACTOR=1"):
    return extern.load(files, "fill", flags=flags)(torch.zeros(())).item()


@pytest.mark.interpreter
def test_the_cc_example(capsys):
    runpy.run_path(EXAMPLES / "cc_override.py")
    KERNEL_REGISTRY.unregister("leaky_relu", "default", "mine")
    row = flag_gems.stats()["leaky_relu [mine]"]
    assert (row.triton, row.reasons) == (1, {"not dense float32": 1}) and flag_gems.stats()["leaky_relu"].triton == 1


@pytest.mark.interpreter
def test_an_in_place_op_writes_its_first_argument():
    extern.register("leaky_relu_", "default", "mine", EXAMPLES / "leaky_relu.cc", "leaky_relu")
    x = torch.tensor([-2.0, 3.0])
    assert KERNEL_REGISTRY.resolve("leaky_relu_", "default", "mine")(x, 0.5) is x and x.tolist() == [-1, 3]
    KERNEL_REGISTRY.unregister("leaky_relu_", "default", "mine")
    with pytest.raises(ValueError, match="`outputs` has to say"):
        extern.register("leaky_relu", "out", "mine", EXAMPLES / "leaky_relu.cc", "leaky_relu")


@needs_nvcc
@pytest.mark.gpu
def test_the_cu_example():
    example = runpy.run_path(EXAMPLES / "cu_slot.py")
    KERNEL_REGISTRY.unregister("rms_norm", "standard", "mine")
    row = flag_gems.stats()["rms_norm.standard [mine]"]
    assert (row.triton, row.reasons) == (1, {"not dense bfloat16": 1})
    slot, x, weight = (example[name] for name in ("rms_norm", "x", "weight"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # captures only what is launched on the current stream
        out = slot(x, weight, 1e-6)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, [4096], weight, 1e-6))


@needs_nvcc
@pytest.mark.gpu
def test_an_object_with_cuda_code(tmp_path):
    built = tmp_path / "norm.o"
    command = ["nvcc", "-c", "-arch=native", "-Xcompiler=-fPIC", f"-I{extern.INCLUDE_DIR}", EXAMPLES / "rms_norm.cu"]
    subprocess.run([*command, "-o", built], check=True)
    x = torch.full((2, 64), 3.0, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(extern.load(built, "rms_norm")(x, x[0], 0.0), x)


def test_a_build_is_kept_until_something_changes(source, cache):
    assert filled(source) == 3
    (library,) = cache.glob("*.so")
    built = library.stat().st_mtime_ns
    assert filled(source) == 3 and library.stat().st_mtime_ns == built
    assert filled(source, ["-DFACTOR=(1 + 1)"]) == 6
    source.with_name("value.h").write_text("#define VALUE 5")
    assert filled(source) == 5 and len(list(cache.glob("*.so"))) == 3


def test_a_build_systems_output_flags_hide_no_header_and_overwrite_no_file(source):
    theirs = source.with_suffix(".so")
    theirs.write_text("built elsewhere")
    flags = ["-MD", "-MF", source.with_suffix(".d"), "-DFACTOR=1", "-o", theirs]
    assert filled(source, flags) == 3
    source.with_name("value.h").write_text("#define VALUE 5")
    assert filled(source, flags) == 5 and theirs.read_text() == "built elsewhere"


def test_processes_share_a_build_and_mend_a_damaged_one(source, cache):
    arguments = [source], ["-DFACTOR=1"], None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        with multiprocessing.get_context("fork").Pool(3) as pool:
            (library,) = set(pool.starmap(toolchain.build, [arguments] * 3))
    library.write_bytes(library.read_bytes()[:100])
    assert filled(source) == 3


def test_an_object_file(source):
    built = source.with_suffix(".o")
    subprocess.run(["g++", "-c", "-fPIC", "-DFACTOR=4", f"-I{extern.INCLUDE_DIR}", source, "-o", built], check=True)
    assert filled(built, []) == 12


def test_failures_name_the_cause(source, cache, monkeypatch):
    with pytest.raises(extern.BuildError, match=r"(?s)fill\.cc:5.*FACTOR.*The command was"):
        filled(source, [])
    assert not list(cache.glob("*.so"))
    with pytest.raises(extern.BuildError, match=r"no GEMS_KERNEL\(typo\)"):
        extern.load(source, "typo", flags="-DFACTOR=1")
    with pytest.raises(extern.BuildError, match="version 2 of gems_extern.h"):
        extern.load(PROBE, "probe", flags="-DCLAIMED=2")
    with pytest.raises(TypeError, match="`outputs` must return tensors, not int"):
        extern.load(source, "fill", flags="-DFACTOR=1", outputs=lambda x: x.shape)(torch.zeros(1))
    source.with_name("value.h").write_text("float absent();\n#define VALUE absent()")
    with pytest.raises(extern.BuildError, match="undefined symbol.*absent"):
        filled(source)
    with pytest.raises(FileNotFoundError, match="other.cc"):
        filled(source.with_name("other.cc"))
    with pytest.raises(ValueError, match="must end in"):
        filled(source.with_name("value.h"))
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(extern.BuildError, match="found no nvcc"):
        filled(EXAMPLES / "rms_norm.cu")


def test_arguments_reach_a_kernel_of_version_1():
    probe = extern.load(PROBE, "probe", outputs=lambda value=None, status=0: torch.zeros(9, dtype=torch.float64))
    # The kind, dtype, first byte, integer, real, ndim, the first two sizes, and the first stride.
    tensor = torch.arange(24, dtype=torch.int16).view(4, 6)[1:, ::2]
    assert probe(tensor).tolist() == [1, 2, 6, 0, 0, 2, 3, 3, 6]
    assert probe(None).tolist() == [0] * 9
    assert probe(-(2**40)).tolist()[:5] == [2, 0, 0, -(2**40), -(2**40)]
    assert probe(value=0.1).tolist()[:5] == [3, 0, 0, 0, 0.1]
    assert probe(torch.Size([7, 9])).tolist() == [4, 0, 0, 0, 0, 2, 7, 9, 0]
    assert probe("tanh").tolist()[:3] == [5, 0, ord("t")]
    assert probe(torch.bfloat16).tolist()[:2] == [6, 15]
    with pytest.raises(RuntimeError, match="probe: as asked"):
        probe(status=2)
    unusual = [tensor.to_sparse(), torch.ones(2, dtype=torch.cfloat).conj(), torch.ones([1] * 9), tensor.to("meta")]
    for value in (*unusual, torch.ones(2, requires_grad=True), 2**63, 1j, [tensor]):
        with pytest.raises(extern.Decline):
            probe(value)


def test_writing_an_argument_is_seen_by_autograd(source):
    fill = extern.load(source, "fill", flags="-DFACTOR=1", outputs=lambda x: x)
    saved = torch.ones(())
    product = saved * torch.ones((), requires_grad=True)
    assert fill(saved) is saved and saved.item() == 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
