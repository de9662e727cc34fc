"""A working directory with the example plug-ins, and a registry that each test starts anew."""

import shutil
import sys

import pytest
from hydra.core.config_store import ConfigStore

from anger import plugins
from tests.helpers import ROOT

SMALL_CORPUS = ["data.speakers=4", "data.utterances=12"]
NETWORK = ["plugins=[attention]", "backend=attention", "backend.units=8", "gradient.utterances=16"]


def unload_plugins(directory):
    """Make the process behave as a new one that has imported nothing from `directory`."""
    for group, classes in plugins.PLUGIN_CLASSES.items():
        classes.clear()
        ConfigStore.instance().repo.pop(group, None)
    plugins._import_entry_points.cache_clear()
    for path in directory.glob("*.py"):
        sys.modules.pop(path.stem, None)


def edit_plugin(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    unload_plugins(path.parent)


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    for name in ("log_mel.py", "attention.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # its timestamps are whole seconds
    yield tmp_path
    unload_plugins(tmp_path)
