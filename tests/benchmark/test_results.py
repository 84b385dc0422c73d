"""Result files, comparisons and reports. None of this needs a GPU."""

import csv
import html.parser
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from flag_gems.benchmark.results import Result, Run, as_csv, as_json, load
from flag_gems.cli import main

SAMPLES = Path(__file__).parent / "samples"
CASE = Result("kernel", "memory", "add", "4 x 4", "bfloat16", "kernel", "default", seconds=1e-5, stock_seconds=2e-5)


@pytest.fixture
def save(tmp_path):
    def write(name, *results, complete=True, device="a GPU"):
        encode = as_csv if name.endswith(".csv") else as_json
        (tmp_path / name).write_bytes(encode(Run({"device": device}, list(results), complete)).encode())
        return str(tmp_path / name)

    return write


def test_files_of_version_1_open(capsys):
    run = load(SAMPLES / "version-1.json")
    assert run == load(SAMPLES / "version-1.csv")
    assert {each.section for each in run.results} == {"ceiling", "kernel", "host", "model", "soak"}
    assert "H100" in run.environment["device"] and run.environment["torch"].startswith("2.11")
    assert main(["bench", "--load", str(SAMPLES / "version-1.csv")]) == 0
    assert "geometric means" in capsys.readouterr().out


def saved_again(folder, change, delimiter=","):
    rows = list(csv.reader((SAMPLES / "version-1.csv").read_text().splitlines()))
    with (folder / "r.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows(change(rows))
    return folder / "r.csv"


def with_cell(rows, line, column, text):
    rows[line - 1][rows[0].index(column)] = text
    return rows


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "change",
    [
        lambda rows: [[f" {title.replace('_', ' ').title()}" for title in rows[0]], *rows[1:]],
        lambda rows: [["Results"], [], rows[0], [""] * 9, *rows[1:5], [], rows[0], *rows[5:]],
        lambda rows: [row[::-1] for row in rows],
        lambda rows: [[*row, "", ""] for row in rows],
        lambda rows: [row[:9] + [cell.replace(".", ",") for cell in row[9:28]] + row[28:] for row in rows],
    ],
    ids=["letter case", "title and empty rows", "order", "empty columns", "decimal commas"],
)
def test_a_spreadsheet_may_save_the_file_again(tmp_path, change, delimiter):
    assert load(saved_again(tmp_path, change, delimiter)) == load(SAMPLES / "version-1.json")


@pytest.mark.parametrize(
    "cell, message",
    [
        ((1, "stock_seconds", "stock time"), "line 1: the header has no column 'stock_seconds'"),
        ((1, "device", "GPU"), "the header has no column 'device'"),
        ((5, "bytes", "100,663"), "line 5: bytes must be a plain number"),
        ((6, "version", "2"), "line 6: format version 2"),
        ((3, "complete", "WAHR"), "line 3: complete must be True or False"),
        ((3, "series", "[" * 100_000), "nested too deeply"),
    ],
)
def test_a_csv_file_is_never_misread(tmp_path, cell, message):
    with pytest.raises(ValueError, match=message):
        load(saved_again(tmp_path, lambda rows: with_cell(rows, *cell)))


@pytest.mark.parametrize("name", ["r.json", "r.csv"])
def test_awkward_content_survives(save, name):
    awkward = replace(CASE, name="=1+1", case="'µ\",\r\n", notes="-1 µs", series={"loss": [1.5, math.nan]})
    [found] = load(save(name, awkward, complete=False)).results
    assert replace(found, series={}) == replace(awkward, series={})
    assert found.series["loss"][0] == 1.5 and math.isnan(found.series["loss"][1])


def test_failed_calls_are_no_part_of_the_mean(save, capsys):
    right = Result("host", "replay", "add", variant="native", seconds=1e-6, stock_seconds=2e-6)
    wrong = replace(right, name="cat", stock_seconds=8e-6, error="the result is wrong")
    assert main(["bench", "--load", save("r.json", right, wrong, replace(wrong, variant="python", seconds=None))]) == 0
    means = [line for line in capsys.readouterr().out.splitlines() if "times as fast" in line]
    assert means == ["host time, native: 2.00 times as fast as stock in the geometric mean"]


@pytest.mark.parametrize(
    "words, message",
    [
        ("--collect-marks names.yaml --load r.json", "--collect-marks cannot be combined with --load"),
        ("host --shape-file shapes.yaml", "--shape-file has no effect on host"),
    ],
)
def test_an_option_is_not_ignored(words, message, capsys):
    assert main(["bench", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_other_programs_can_read_the_files(save):
    result = replace(CASE, name="=1+1", bytes=3e7, flops=1e9, floor_seconds=5e-6, relative_error=math.nan)
    [row] = json.loads(Path(save("r.json", result)).read_text(), parse_constant=pytest.fail)["results"]
    assert [row[name] for name in ("speedup", "gbps", "tflops", "floor_share")] == [2, 3000, 100, 0.5]
    [row] = csv.DictReader(Path(save("r.csv", result)).read_text().splitlines())
    assert (row["name"], row["version"], row["device"]) == ("'=1+1", "1", "a GPU")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], "not a results file, or damaged"),
        (lambda text: "[]", "holds no results"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2, but this release reads version 1"),
        (lambda text: text.replace("1e-05", '"fast"'), "result 1: seconds must be a number"),
        (lambda text: text.replace('"section"', '"part"'), "result 1: a result needs"),
        (lambda text: text.replace('"stock_seconds"', '"stock time"'), "result 1: unknown field 'stock time'"),
        (lambda text: "[" * 100_000, "nested too deeply"),
    ],
)
def test_damaged_files_are_named(save, capsys, damage, message):
    file = Path(save("r.json", CASE))
    file.write_text(damage(file.read_text()))
    assert main(["bench", "--load", str(file)]) == 2
    printed = capsys.readouterr().err
    assert f"{file}: " in printed and message in printed


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({}, 0),
        (dict(seconds=1.04e-5), 0),
        (dict(seconds=1.1e-5), 1),
        (dict(seconds=1.1e-5, noise=0.04), 0),
        (dict(seconds=1.5e-5, stock_seconds=3e-5), 0),  # a hot machine
        (dict(stock_seconds=1e-5), 0),  # a faster PyTorch
        (dict(seconds=0.5e-5), 0),
        (dict(error="the result is wrong"), 1),
        (dict(seconds=None), 1),
        (dict(peak_bytes=120), 1),
    ],
)
def test_regressions(save, capsys, change, status):
    old = replace(CASE, peak_bytes=100)
    assert main(["bench", "--compare", save("old.csv", old), save("new.json", replace(old, **change))]) == status
    assert ("REGRESSION   memory: add: 4 x 4 (default)" in capsys.readouterr().out) == bool(status)


def test_what_a_comparison_covers(save, capsys):
    other, slower = replace(CASE, name="mul"), replace(CASE, seconds=1.1e-5)
    old = save("old.json", CASE, other)

    def status(*results, options=(), **more):
        return main(["bench", "--compare", old, save("new.json", *results, **more), *options])

    assert status(slower, options=["--threshold", "15"]) == 0
    assert status(CASE) == 0 and "missing: 1" in capsys.readouterr().out
    assert status(CASE, complete=False) == 1
    assert status(CASE, replace(CASE, name="new", error="wrong")) == 1
    assert status(replace(CASE, seconds=5e-6, stock_seconds=5e-6), device="a faster GPU") == 1
    assert status(replace(CASE, name="new")) == 2 and "no result in common" in capsys.readouterr().err


def test_report(save, tmp_path):
    pytest.importorskip("matplotlib")
    text = "<script>$x^$ & </table>"
    failed = save("more.json", replace(CASE, name=text, error=text), replace(CASE, name=text, case=""), device=text)
    page, plot = tmp_path / "report.html", tmp_path / "headline.svg"
    assert main(["bench", "--load", str(SAMPLES / "version-1.json"), failed, "-o", str(page), "-o", str(plot)]) == 0
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(page.read_text(encoding="utf-8"))
    addresses = [each[name] for _, each in tags for name in ("src", "href") if name in each]
    assert sum(each.startswith("data:image/svg") for each in addresses) >= 5
    assert all(each.startswith(("data:", "#")) for each in addresses) and "script" not in dict(tags)
    assert {"Failures", "Whole models", "Kernels", "Host time", "Soak", f"FAILED: {text}"} <= set(texts)
    assert "T5-base training" in plot.read_text(encoding="utf-8")


def test_the_plot_needs_models(save, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["bench", "--load", save("r.json", CASE), "-o", str(tmp_path / "headline.svg")]) == 2
    assert "these results have none" in capsys.readouterr().err and not (tmp_path / "headline.svg").exists()
