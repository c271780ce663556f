import importlib.util
import sys

from dpfast.scripts.rebinding import ImportHook


def test_a_library_is_met_at_its_import_and_keeps_its_own_loader(script, monkeypatch):
    monkeypatch.syspath_prepend(script("ready = True", "watched.py").parent)
    monkeypatch.setitem(sys.modules, "watched", None)
    del sys.modules["watched"]
    seen, finders = [], list(sys.meta_path)
    ImportHook("watched", lambda module: seen.append(module.ready))
    ImportHook("watched", seen.append).cancel()
    ImportHook("watched", lambda module: seen.append(module.__name__))
    assert importlib.util.find_spec("watched")
    assert not seen
    assert importlib.import_module("watched").__loader__.get_source("watched") == "ready = True"
    assert seen == [True, "watched"]
    assert sys.meta_path == finders
