import itertools

import pytest

from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs import spaces, store
from flag_gems.runtime.configs.data import Tuning
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.observe import notices

_numbers = itertools.count()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty store, in this process and its children."""
    get_overrides()  # the native replay is built in the usual cache
    monkeypatch.setattr(store, "cache_root", lambda: tmp_path / "cache")
    monkeypatch.setattr(notices, "_given", set())
    monkeypatch.setattr(spaces, "widened", None)
    monkeypatch.setattr(get_backend_state().tuning, "stores", {})
    for variable in ("USE_FLAGTUNE", "FLAGTUNE_INCLUDE", "TRITON_PRINT_AUTOTUNING"):
        monkeypatch.delenv(variable, raising=False)
    yield tmp_path / "cache"
    get_overrides().forget_plans()


@pytest.fixture
def restart():
    """Forgets what a new process would not know."""

    def forget():
        get_backend_state().tuning.stores.clear()
        get_overrides().forget_plans()

    return forget


@pytest.fixture
def layers(tmp_path, monkeypatch):
    """Makes a `Tuning` from one dict of files for each layer, the most specific first."""

    def make(*contents, above=()):
        names = [f"tuning_layer_{next(_numbers)}" for _ in contents]
        for name, files in zip(names, contents):
            (tmp_path / name).mkdir()
            for filename, text in {"__init__.py": "", **files}.items():
                (tmp_path / name / filename).write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.syspath_prepend(tmp_path)
        return Tuning([*names, *above])

    return make


@pytest.fixture
def install(layers, monkeypatch):
    """Puts a layer with these files above this process's own."""

    def put(files):
        state = get_backend_state()
        monkeypatch.setattr(state, "tuning", layers(files, above=state.layers))
        monkeypatch.setattr(state.tuning, "layers", state.layers)
        get_overrides().forget_plans()
        return state.tuning

    return put
