"""Rules about the source itself: layering, private API, annotations and kernel launches."""

import ast
import functools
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
    "integrations",
    "vendors",
    "extend",
    "harness",
    "testing",
    "verification",
    "logging_utils",
    "benchmark",
    "tuner",
    "cli",
    "__main__",
    "__init__",
]
KERNEL_LAYERS = ("engines", "ops", "fused", "vendors")
ADAPTERS = (
    "torch_private.py",
    "dynamo.py",
    "torch_rehearsal.py",
    "triton_private.py",
    "triton_backports.py",
    "triton_cache.py",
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


@functools.cache
def tree_of(file):
    return ast.parse(file.read_text())


@functools.cache
def nodes_in(file):
    return list(ast.walk(tree_of(file)))


def is_device_code(function):
    return any(re.search(r"\b(jit|constexpr_function)\b", ast.unparse(each)) for each in function.decorator_list)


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
        for layer in imported_layers(tree_of(file))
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
        parameters = [
            each
            for each in ast.iter_child_nodes(node.args)
            if isinstance(each, ast.arg) and each.arg not in ("self", "cls")
        ]
        return not is_device_code(node) and (
            node.returns is None or any(each.annotation is None for each in parameters)
        )

    functions = [(file, node) for file in SOURCES for node in nodes_in(file) if isinstance(node, ast.FunctionDef)]
    assert not [f"{file.relative_to(ROOT)}: {node.name}" for file, node in functions if lacks_annotations(node)]


def nodes_of(kind, layers=KERNEL_LAYERS):
    """Each node of this kind in these layers, with its place as `file:line`."""
    for file, parts in SOURCES.items():
        if parts[0] in layers:
            for node in nodes_in(file):
                if isinstance(node, kind):
                    yield f"{file.relative_to(ROOT)}:{node.lineno}", node


def test_launches_splat_no_positional_arguments():
    launches = [(place, node) for place, node in nodes_of(ast.Call) if ast.unparse(node.func) == "p.launch"]
    assert launches
    assert not [place for place, node in launches if any(isinstance(each, ast.Starred) for each in node.args)]


def test_kernels_take_fewer_than_16_parameters():
    kernels = [(place, node) for place, node in nodes_of(ast.FunctionDef) if is_device_code(node)]
    assert kernels
    assert not [f"{place} {node.name}" for place, node in kernels if len(node.args.args + node.args.kwonlyargs) >= 16]


def test_kernel_arguments_have_typed_fields():
    fields = [
        (f"{place} {node.name}.{field.target.id}", ast.unparse(field.annotation))
        for place, node in nodes_of(ast.ClassDef)
        if any(ast.unparse(base).endswith("NamedTuple") for base in node.bases)
        for field in node.body
        if isinstance(field, ast.AnnAssign)
    ]
    assert fields
    assert not [name for name, annotation in fields if "Any" in annotation.split(" | ")]


def test_planners_cannot_tell_a_symbolic_size_from_a_number():
    pattern = r"type\(.*\) (is|is not|in|not in|==|!=) .*\b(int|float)\b"
    found = [place for place, node in nodes_of(ast.Compare) if re.fullmatch(pattern + r"\)?", ast.unparse(node))]
    assert not [place for place in found if "vendors/interpreter" not in place], "use isinstance"


def test_planners_ask_for_capabilities_and_not_for_the_device_type():
    layers = ("engines", "ops", "fused")
    comparisons = [(place, ast.unparse(node)) for place, node in nodes_of(ast.Compare, layers)]
    found = [place for place, text in comparisons if re.search(r"device[._]type\b.*'(cpu|cuda)'", text)]
    assert not found + [place for place, node in nodes_of(ast.Attribute, layers) if node.attr in ("is_cpu", "is_cuda")]
