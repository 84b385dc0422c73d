import pytest

import flag_gems
from flag_gems.runtime.dispatch.selection import all_keys, select
from flag_gems.runtime.observe.notices import GemsWarning

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "name, selected, left",
    [
        ("add.Tensor", "add.Tensor", "add.Scalar"),
        ("aten::add.Tensor", "add.Tensor", "add.Scalar"),
        ("add", "add.out", "add_.Tensor"),
        ("sum", "sum.dim_IntList", "mean.dim"),
        ("sum_dim", "sum.dim_IntList", "sum"),
        ("_softmax", "_softmax", "_log_softmax"),
        ("softmax", "_softmax.out", "_softmax_backward_data"),
        ("softmax_backward", "_softmax_backward_data", "_softmax"),
        ("layer_norm", "native_layer_norm", "native_layer_norm_backward"),
        ("rms_norm", "_fused_rms_norm", "native_layer_norm"),
        ("true_divide", "div.Tensor", "div.Tensor_mode"),
        ("to_copy", "_to_copy", "copy_"),
        ("fill_scalar_", "fill_.Scalar", "fill_.Tensor"),
    ],
)
def test_names(name, selected, left):
    for selector in ([name], {name}, name):
        assert selected in select(selector, None) and left not in select(selector, None)
    assert select(None, [name]) == all_keys() - select([name], None)


def test_an_empty_include_selects_nothing():
    with flag_gems.use_gems(include=[]):
        assert flag_gems.all_registered_keys() == []


def test_include_wins_over_exclude():
    with flag_gems.use_gems(include=["neg"], exclude=["neg"]):
        assert "neg" in flag_gems.all_registered_keys()


def test_the_default_selection_is_everything():
    with flag_gems.only_enable(policy="triton"):
        assert set(flag_gems.all_registered_keys()) == all_keys() == select(None, "default")
        assert len(flag_gems.all_registered_ops()) == len(all_keys())
        assert {"sum_dim", "true_divide", "softmax"} <= set(flag_gems.all_registered_ops())


def test_an_op_that_is_not_ours_is_told_from_a_typo():
    with pytest.warns(GemsWarning, match="'linear', which is not overridden"):
        assert select(None, ["linear"]) == all_keys()


@pytest.mark.parametrize(
    "content",
    [
        b"include: [neg]\nexclude: [neg]\n",
        b"version: 1\ninclude: [neg]\nexclude: [neg]\n",
        b"\xef\xbb\xbfInclude:\r\n  - neg\r\n  -\r\nEXCLUDE: neg\r\n",
        "include: [neg]\nexclude: [neg]\n".encode("utf-16"),
        b"- neg\n",
    ],
)
def test_files(tmp_path, content):
    file = tmp_path / "ops.yaml"
    file.write_bytes(content)
    assert select(file, None) == select(["neg"], None)
    assert select(None, str(file)) == select(None, ["neg"])


def test_an_empty_file(tmp_path):
    file = tmp_path / "ops.yaml"
    file.touch()
    assert select(None, file) == all_keys()
    with pytest.warns(GemsWarning, match="no `include` list"):
        assert not select(file, None)


@pytest.mark.parametrize(
    "text, message",
    [
        ("exclude:\n  - neg\n - mm\n", r"ops.yaml, line 3"),
        ("exlude: [neg]\n", "unknown key 'exlude'"),
        ("exclude: [[neg]]\n", "list of op names"),
        ("version: 2\nexclude: [neg]\n", "format version 2"),
        ("exclude: [neg]\nexclude: [mm]\n", "line 2.*'exclude'"),
    ],
)
def test_a_bad_file_is_an_error_and_changes_nothing(tmp_path, text, message):
    (tmp_path / "ops.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        flag_gems.enable(unused=tmp_path / "ops.yaml")
    assert flag_gems.all_registered_keys() == []


def test_a_missing_file_is_an_error():
    with pytest.raises(FileNotFoundError, match="absent.yaml"):
        flag_gems.enable(unused="absent.yaml")


def test_a_file_of_other_words_is_refused(tmp_path):
    (tmp_path / "notes.yaml").write_text("\n".join(["- sum", *(f"- word{each}" for each in range(1000))]))
    with pytest.raises(ValueError, match="line 2: this is not a list of op names: 1000 of its 1001 words"):
        select(None, tmp_path / "notes.yaml")


def test_many_unknown_names_give_few_warnings():
    with pytest.warns(GemsWarning) as warned:
        assert select(["neg", *(f"word{each}" for each in range(1000))], None) == select(["neg"], None)
    assert len(warned) == 6 and "995 more names" in str(warned[-1].message)
