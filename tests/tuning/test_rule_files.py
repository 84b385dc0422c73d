"""Rewriting `heuristics.yaml` and `routing.yaml`, and the migration from version 1."""

from pathlib import Path

import pytest
import yaml

from flag_gems.tuner.rule_files import RuleFile

VERSION_1 = (Path(__file__).parent / "samples" / "routing-1.yaml").read_text(encoding="utf-8")


def rewritten(folder, text, encoding="utf-8"):
    (folder / "routing.yaml").write_bytes(text.encode(encoding))
    RuleFile(folder, "routing.yaml").save()
    return (folder / "routing.yaml").read_text(encoding="utf-8")


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_version_1_is_migrated_whole(tmp_path, encoding, newline):
    text = rewritten(tmp_path, VERSION_1.replace("\n", newline), encoding)
    assert yaml.safe_load(text) == {
        "version": 2,
        "elementwise": [
            {
                "when": {"function": ["power", "a #b"], "numel": {"min": 262144}},
                "measured": "2 cases, 0.83x to 0.91x stock",
            },
            {
                "when": {"function": ["igamma", "igammac"], "numel": {"min": 1024}},
                "why": "computes in float64",
                "measured": "2 cases, 0.28x to 0.56x stock",
            },
        ],
        "nonzero": [{"when": {}, "keep": True, "why": "host time", "measured": "9 cases, 0.14x to 1.42x stock"}],
        "unique": [{"when": {}}],
        "cat": [{"when": {"pieces": {"min": 17}}, "keep": True, "why": "keeps 17 µs", "measured": "unmeasured"}],
    }
    comments = ["A header.", "Above a name.", "after a name", "Above a rule.", "Above a list on one line.", "A footer."]
    assert [line.strip()[2:] for line in text.splitlines() if line.strip().startswith("#")] == comments
    assert rewritten(tmp_path, text) == text


def test_a_comment_of_version_2_is_kept_and_means_nothing(tmp_path):
    text = rewritten(tmp_path, "version: 2\nk:\n  - when: {}  # keep: host time [1 case]\n")
    assert yaml.safe_load(text)["k"] == [{"when": {}}] and "# keep: host time [1 case]" in text


@pytest.mark.parametrize(
    "text, message",
    [
        ("version: 3\n", "format version 3"),
        ("version: 2\nk:\n  - keep: host time\n", "line 3: `keep` is true or false"),
    ],
)
def test_a_bad_file_is_left_as_it_is(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        rewritten(tmp_path, text)
    assert (tmp_path / "routing.yaml").read_text() == text
