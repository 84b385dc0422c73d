"""Rules about the source itself: layering, private API and annotations."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"src/flag_gems": (), "vendors": ("vendors",), "benchmark": ("benchmark",)}
# Each may import from those before it.
LAYERS = [
    "version",
    "accuracy",
    "runtime",
    "engines",
    "utils",
    "ops",
    "fused",
    "modules",
    "models",
    "extern",
    "patches",
    "vendors",
    "testing",
    "verification",
    "logging_utils",
    "benchmark",
    "tuner",
    "cli",
    "__main__",
    "__init__",
]
ADAPTERS = (
    "torch_private.py",
    "triton_private.py",
    "triton_backports.py",
    "interpreter/execute.py",
    "interpreter/patching.py",
    "interpreter/repairs.py",
    "interpreter/shortcuts.py",
    "interpreter/libdevice.py",
)
PRIVATE = re.compile(r"\btorch\.(?!ops\b)(\w+\.)*_(?!_)\w|\btriton\.(runtime|compiler|backends)\b")
# Operators with a leading underscore, such as torch._grouped_mm, are what cases are about.
CASES = ("testing/cases/", "benchmark/cases/", "testing/opinfo.py")

SOURCES = {
    file: (*prefix, *file.relative_to(ROOT / folder).with_suffix("").parts)
    for folder, prefix in FOLDERS.items()
    for file in sorted((ROOT / folder).rglob("*.py"))
}


def imported_layers(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names = [f"{node.module}.{each.name}" for each in node.names]
        else:
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("flag_gems."))


def test_imports_run_downward():
    upward = [
        f"{file.relative_to(ROOT)} imports {layer}"
        for file, parts in SOURCES.items()
        for layer in imported_layers(ast.parse(file.read_text()))
        if layer in LAYERS and LAYERS.index(layer) > LAYERS.index(parts[0])
    ]
    assert not upward


def test_private_api_stays_in_the_adapters():
    files = [file for file in SOURCES if not any(part in file.as_posix() for part in (*ADAPTERS, *CASES))]
    assert not [
        f"{file.relative_to(ROOT)}: {found[0]}" for file in files if (found := PRIVATE.search(file.read_text()))
    ]


def test_gluon_is_imported_only_by_its_adapter():
    files = [file.name for file in SOURCES if re.search(r"\btriton(\.| import )experimental\b", file.read_text())]
    assert files == ["gluon.py"]


@pytest.mark.parametrize("layer", ["engines", "ops", "fused"])
def test_generic_code_asks_for_no_vendor_by_name(layer):
    files = [file for file, parts in SOURCES.items() if parts[0] == layer]
    assert not [file for file in files if re.search(r"""["'](nvidia|amd|hopper|interpreter)["']""", file.read_text())]


def test_host_functions_are_annotated():
    def lacks_annotations(node):
        is_device_code = any(
            re.search(r"\b(jit|constexpr_function)\b", ast.unparse(each)) for each in node.decorator_list
        )
        parameters = [
            each
            for each in ast.iter_child_nodes(node.args)
            if isinstance(each, ast.arg) and each.arg not in ("self", "cls")
        ]
        return not is_device_code and (node.returns is None or any(each.annotation is None for each in parameters))

    functions = [
        (file, node)
        for file in SOURCES
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.FunctionDef)
    ]
    assert not [f"{file.relative_to(ROOT)}: {node.name}" for file, node in functions if lacks_annotations(node)]
