import multiprocessing
import random
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import triton

import flag_gems
from flag_gems.runtime.configs.journal import Journal
from flag_gems.runtime.configs.store import Store, Winner, folder_for
from flag_gems.runtime.configs.tunable import current_store
from flag_gems.runtime.observe.notices import GemsWarning

SAMPLES = Path(__file__).parent / "samples"


def winner(number):
    return Winner("op", str(number), {}, {"k": {"BLOCK": number}})


def numbers_in(folder):
    return sorted(map(int, Store(folder).winners.get("op", {})))


def test_a_store_of_version_1_takes_effect(device, restart):
    shutil.copytree(SAMPLES / "store-1", current_store().journal.folder)
    restart()
    tuning = flag_gems.runtime.backend.get_backend_state().tuning
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "consulted", [])
        inputs = [torch.ones(size, device=device) for size in (100_000, 140_000, 24, 25)]
        with flag_gems.use_gems(policy="fastest"):
            results = [-x for x in inputs]
        assert [config["BLOCK"] for _, _, config in tuning.consulted[:2]] == [16384, 1024]
    assert all(torch.equal(a, -b) for a, b in zip(results, inputs))
    assert (flag_gems.stats()["neg"].triton, flag_gems.stats()["neg"].reasons) == (3, {"stock is faster": 1})
    with flag_gems.use_gems(policy="triton"):
        inputs[2].neg()
    assert flag_gems.stats()["neg"].triton == 4


def test_a_result_can_overrule_routing_and_holds_only_under_its_settings(install, device):
    install({"routing.yaml": "neg: [{when: {}}]"})
    current_store().add([Winner("neg", "float32[8]", {"default_dtype": "torch.float32"}, {}, stock=False)])
    x = torch.ones(8, device=device)
    with flag_gems.use_gems(policy="fastest"):
        x.neg()
        torch.set_default_dtype(torch.float64)
        try:
            x.neg()
        finally:
            torch.set_default_dtype(torch.float32)
    assert (flag_gems.stats()["neg"].triton, flag_gems.stats()["neg"].stock) == (1, 1)


def test_each_gpu_and_triton_has_its_own(cache, monkeypatch):
    folders = {folder_for("GPU A", "x.hopper"), folder_for("../GPU B", "x.hopper"), folder_for("GPU A", "x.ampere")}
    monkeypatch.setattr(triton, "__version__", "9.9.9")
    folders.add(folder_for("GPU A", "x.hopper"))
    assert len(folders) == 4 and {each.parent for each in folders} == {cache / "config_cache"}


def test_the_newest_result_wins(tmp_path):
    for configs in ({"k": {"A": 1}}, {"k": {"A": 2}}, {"k": {"A": 1}}, {}):
        Store(tmp_path).add([winner(1)._replace(configs=configs)])
        assert [each.configs for each in Store(tmp_path).winners["op"]["1"]] == [configs] * bool(configs)


def test_concurrent_writers_and_a_kill(tmp_path):
    store, context = Store(tmp_path), multiprocessing.get_context("fork")
    store.add([winner(0)])
    is_writing = context.Event()

    def write(numbers):
        for number in numbers:
            store.add([winner(number)])
            if number == 10_100:
                is_writing.set()

    ranges = [range(1, 200), range(200, 400), range(400, 600), range(10_000, 10**9)]
    *writers, victim = processes = [context.Process(target=write, args=(each,)) for each in ranges]
    for each in processes:
        each.start()
    assert is_writing.wait(60)
    victim.kill()
    for each in processes:
        each.join()
    assert [each.exitcode for each in writers] == [0, 0, 0]
    assert numbers_in(tmp_path)[:701] == [*range(600), *range(10_000, 10_101)]


def test_a_torn_write_loses_nothing_earlier(tmp_path):
    Store(tmp_path).add([winner(1), winner(2)])
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for length in range(whole.index(b"\n") + 1, len(whole) - 1):
        file.write_bytes(whole[:length])
        assert numbers_in(tmp_path) == [1]
    Store(tmp_path).add([winner(3)])
    assert numbers_in(tmp_path) == [1, 3]


def test_damage_costs_only_the_damaged_results(tmp_path):
    Store(tmp_path).add(map(winner, range(20)))
    (file,) = tmp_path.iterdir()
    whole, draw = file.read_bytes(), random.Random(0)
    (tmp_path / "noise.jsonl").write_bytes(draw.randbytes(5000))
    (tmp_path / "folder.jsonl").mkdir()
    Journal(tmp_path).add([{"op": 1}, {"version": 2, **winner(99)._asdict()}])
    with pytest.warns(GemsWarning) as caught:
        assert numbers_in(tmp_path) == list(range(20))
    for problem in ("damaged", "folder.jsonl", "lacks a field", "format version 2"):
        assert any(problem in str(each.message) for each in caught)
    for _ in range(50):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] ^= 1 << draw.randrange(8)
        file.write_bytes(damaged)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = Store(tmp_path).winners["op"]
        assert len(found) >= 18 and all(each == [winner(int(calls))] for calls, each in found.items())


def test_a_disk_that_cannot_be_written(tmp_path, monkeypatch):
    Store(tmp_path).add([winner(1)])
    opened = Path.open

    def read_only(path, mode="r", *args, **kwargs):
        if "r" not in mode:
            raise OSError(30, "Read-only file system")
        return opened(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", read_only)
    store = Store(tmp_path)
    with pytest.warns(GemsWarning, match="cannot keep tuning results.*Read-only"):
        store.add([winner(2)])
    assert list(store.winners["op"]) == ["1", "2"] and numbers_in(tmp_path) == [1]
