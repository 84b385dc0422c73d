import time

import pytest
import torch

import flag_gems
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.dispatch.selection import select
from flag_gems.runtime.observe.notices import GemsWarning


def test_the_first_matching_rule_of_the_most_specific_layer_wins(layers):
    arch = "k: [{when: {n: {min: 100}, dtype: [float16, bfloat16]}, use: {BLOCK: 3}}]"
    tuning = layers({"heuristics.yaml": arch}, {"heuristics.yaml": "k: [{when: {n: {max: 500}}, use: {BLOCK: 2}}]"})
    default = {"BLOCK": 1, "num_warps": 4}
    assert tuning.config("k", default, {"n": 100, "dtype": torch.float16}) == {"BLOCK": 3, "num_warps": 4}
    assert tuning.config("k", default, {"n": 100, "dtype": torch.float32})["BLOCK"] == 2
    assert tuning.config("k", default, {"n": 501}) == tuning.config("other", default, {}) == default


def test_routing(layers):
    tuning = layers({"routing.yaml": "version: 1\nk: [{when: {dense: true}}]"})
    assert [tuning.routes_to_stock("k", features) for features in ({"dense": True}, {"dense": False}, {})] == [
        True,
        False,
        False,
    ]


def test_both_forms_of_search_space(layers):
    text = """
    k:
      - {META: {M: 1}, num_warps: 8}
      - {gen: true, param_map: {META: {M: ms, N: [5, 6], SPLIT: 1}, num_warps: ws}, ms: [2], ws: [2]}
      - {gen: true, param_map: {META: tiles, num_stages: [3]}, tiles: [{M: 9}]}
    """
    tuning = layers({"tune_configs.yaml": text}, {"tune_configs.yaml": "k: [{META: {M: 0}}]\nj: [{META: {M: 0}}]"})
    assert [(each.kwargs, each.num_warps, each.num_stages) for each in tuning.triton_configs("k")] == [
        ({"M": 1}, 8, 2),
        ({"M": 2, "N": 6, "SPLIT": 1}, 2, 2),
        ({"M": 2, "N": 5, "SPLIT": 1}, 2, 2),
        ({"M": 9}, 4, 3),
    ]
    assert len(tuning.triton_configs("j")) == 1 and tuning.triton_configs("unknown") == []


def test_python_heuristics(layers):
    tuning = layers({}, {"heuristics.py": "HEURISTICS_CONFIGS = {'k': {'BLOCK': len}}"})
    assert tuning.python_heuristics("k") == {"BLOCK": len} and tuning.python_heuristics("j") is None


@pytest.mark.parametrize(
    "text, message",
    [
        ("k: [{if: {}}]", "a rule is"),
        ("k: [{when: {n: {above: 1}}}]", "only `min`"),
        ("k: [{when: {dtype: bf16}}]", "unknown dtype"),
        ("[1]", "mapping"),
    ],
)
def test_bad_rules_name_their_file(layers, text, message):
    with pytest.raises(ValueError, match=f"routing.yaml.*{message}"):
        layers({"routing.yaml": text})


def test_the_shipped_data_loads():
    tuning = BackendState({"GEMS_VENDOR": "nvidia", "ARCH": "hopper"}).tuning
    assert tuning.routing and flag_gems.runtime.get_tuned_config("elementwise")
    assert flag_gems.runtime.get_heuristic_config("unknown") is None


def test_python_heuristics_reach_planners_in_the_order_of_the_layers(layers, install, device):
    code = "HEURISTICS_CONFIGS = {'k': {'A': lambda args: args['n'] + args['A'], 'B': lambda args: 2 * args['A']}}"
    arch, generic = {"heuristics.yaml": "k: [{when: {n: 1}, use: {A: 9}}]"}, {"heuristics.yaml": "k: [{use: {A: 7}}]"}
    tuning = layers(arch, {"heuristics.py": code}, generic)
    assert [tuning.config("k", {"A": 1}, {"n": n}) for n in (1, 2)] == [{"A": 9}, {"A": 3, "B": 6}]

    tuning = install({"heuristics.py": "HEURISTICS_CONFIGS = {'elementwise': {'BLOCK': lambda a: a['numel'] // 16}}"})
    x = torch.randn(2**17, device=device)
    with tuning.trying({}) as consulted:
        result = flag_gems.neg(x)
    assert torch.equal(result, -x) and consulted[-1][2]["BLOCK"] == 2**13


RULE = "version: 1\nk:\n  - when: {n: {min: 1000}, dtype: [float16], mode: fast}\n    use: {BLOCK: 3, num_warps: 8}\n"


@pytest.mark.parametrize(
    "filename, text",
    [
        ("heuristics.yaml", b"\xef\xbb\xbf" + RULE.replace("\n", "\r\n").encode()),
        ("heuristics.yaml", RULE.encode("utf-16")),
        ("heuristics.yaml", RULE.replace("8", '"8"').replace("3", "'3'")),
        ("HEURISTICS.YML", RULE.upper()),
        ("heuristics.yaml", RULE.lower().replace("1000", "1e3").replace("float16", "torch.float16")),
        ("heuristics.yaml", "---\n" + RULE.replace("- when", "  when") + "unused:\n...\n"),
    ],
)
def test_rules_as_people_save_them(layers, filename, text):
    tuning = layers({filename: text, "routing.yaml": "", "tune_configs.yaml": "# none yet\n"})
    default, features = {"BLOCK": 1}, {"dtype": torch.float16, "mode": "fast"}
    assert tuning.config("k", default, {"n": 1000, **features}) == {"BLOCK": 3, "num_warps": 8}
    assert tuning.config("k", default, {"n": 999, **features}) == default and tuning.search_space("k") == []


def test_a_space_in_another_letter_case(layers):
    text = "K:\n  - {Gen: yes, Param_Map: {Meta: {M: Sizes}, NUM_WARPS: 8}, sizes: [1]}\n  - {meta: {M: 2}}"
    assert layers({"tune_configs.yaml": text}).search_space("k") == [{"M": 1, "num_warps": 8}, {"M": 2}]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("k: [{BLOCK: 256, num_warps: 2.0}]", [{"BLOCK": 256, "num_warps": 2}]),
        ("k: [{NUM_WARPS: 4, num_warps: 2}]", [{"NUM_WARPS": 4, "num_warps": 2}]),
        ("k: [{gen: true, param_map: {BLOCK: [1, 2]}}]", [{"BLOCK": 2}, {"BLOCK": 1}]),
        ("k: [{gen: true, param_map: {META: {A: M, B: m}}, M: [1], m: [2]}]", [{"A": 1, "B": 2}]),
        ("k: [{gen: true, param_map: {META: {A: [1, 2]}, A: [3]}}]", [{"A": 3}]),
        ("sizes: &sizes [8]\nk: [{gen: true, param_map: {META: {A: *sizes}}}]", [{"A": 8}]),
        ("K: [{META: {A: 1}}]\nk: [{META: {A: 2}}]", [{"A": 2}]),
        ("k: [{META: {MODE: '2', TILE: [4, 8]}}]", [{"MODE": "2", "TILE": [4, 8]}]),
        ("''", []),
    ],
)
def test_rarer_forms_of_a_version_1_space(layers, text, expected):
    assert layers({"tune_configs.yaml": text}).search_space("k") == expected


def test_rarer_forms_of_version_1_rules(layers):
    tuning = layers({"heuristics.yaml": "k: [{when: {n: 1}, use: []}, {use: {A: 2}}]", "routing.yaml": "false"})
    assert [tuning.config("k", {"A": 1}, {"n": n}) for n in (1, 2)] == [{"A": 1}, {"A": 2}] and not tuning.routing


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(30))
ABSURD = f"k:\n  - gen: true\n    param_map: {{META: {dict.fromkeys('ABCDEFGH', 'all')}}}\n    all: {list(range(99))}"


@pytest.mark.parametrize(
    "filename, text, message",
    [
        ("heuristics.yaml", "\n- {when: {}}", "line 2: expected a mapping from names"),
        ("heuristics.yaml", "k:\n  - when: {n: {min: many}}", "line 2: `min` takes a number"),
        ("heuristics.yaml", "k:\n  - when: {}\n    use: {BLOCK: [1, 2]}", "line 3: 'BLOCK' takes one"),
        ("heuristics.yaml", "k:\n  - use: {num_warps: four}", "line 2: 'num_warps' takes a whole number"),
        ("heuristics.yaml", "k:\n  - use: {B: !!python/object/apply:os.getpid []}", "line 2: could not determine"),
        ("heuristics.yaml", "k:\n\t- use: {}", "line 2: .*not tabs"),
        ("heuristics.yaml", "k: []\nK: []", "line 2: 'K' is given twice"),
        ("heuristics.yaml", "k: []\n# caf\xe9 au lait\n".encode("latin-1"), "line 2: not UTF-8"),
        ("routing.yaml", "k:\n  - 3", "line 2: an entry"),
        ("routing.yaml", "k: &k\n  - *k", "line 2: the alias"),
        ("routing.yaml", BOMB, "line 6: more than the limit of 200000 values"),
        ("routing.yaml", MERGES, "limit of 200000 values"),
        ("routing.yaml", "[" * 500, "limit of 32 levels"),
        ("tune_configs.yaml", ABSURD, "line 2: .*limit of 10000"),
        ("tune_configs.yaml", "k:\n  - gen: true", "line 2: .*needs a `param_map`"),
        ("tune_configs.yaml", "k:\n  - gen: true\n    param_map: {num_warps: ws}", "line 3: .*'ws', which is missing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_line(layers, filename, text, message):
    began = time.process_time()
    with pytest.raises(ValueError, match=f"{filename}, .*{message}"):
        layers({filename: text}).search_space("k")
    assert time.process_time() - began < 5  # the bombs would take years


def test_selection_files(tmp_path):
    file = tmp_path / "ops.yaml"
    for text in ("EXCLUDE: [NEG, ATEN.ADD.TENSOR]", "neg\nadd.Tensor\n", "exclude: neg, add.tensor"):
        file.write_text(text)
        assert select(None, file) == select(None, ["neg", "add.Tensor"])
    file.write_text("exclude:\n  - neg\n  - sofmax\n")
    with pytest.warns(GemsWarning, match="ops.yaml, line 3: ignoring 'sofmax'"):
        select(None, file)
    file.write_text("exclude:\n  - neg\n  - {mm: 1}\n")
    with pytest.raises(ValueError, match="ops.yaml, line 3"):
        select(None, file)


def test_wider_spaces(install, monkeypatch):
    spaces = "k: [{META: {M: 1}, num_warps: 4}]\nj: [{META: {M: 1}}]"
    install({"tune_configs.yaml": spaces, "expand_configs.yaml": "j: [{META: {M: 1}}, {META: {M: 2}}]"})
    runtime = flag_gems.runtime

    def sizes():
        return [len(runtime.get_tuned_config(name)) for name in "kj"]

    assert [each.num_warps for each in runtime.get_expand_config("k")] == [4, 2, 8]
    assert [each.kwargs["M"] for each in runtime.get_expand_config("j")] == [1, 2]
    assert sizes() == [1, 1] and runtime.get_expand_config("unknown") == []
    for use, include, expected in (("1", "", [3, 2]), ("1", "x, J", [1, 2]), ("", "k", [3, 1]), ("0", "k", [1, 1])):
        monkeypatch.setenv("USE_FLAGTUNE", use)
        monkeypatch.setenv("FLAGTUNE_INCLUDE", include)
        assert sizes() == expected
    monkeypatch.setenv("USE_FLAGTUNE", "maybe")
    with pytest.raises(ValueError, match="USE_FLAGTUNE='maybe'"):
        sizes()
    for include, expected in ((["k"], [3, 1]), (None, [3, 2]), ([], [1, 1])):
        flag_gems.flagtune(include=include)
        assert sizes() == expected
