import json
import os
import shutil
import subprocess
import sys

from anger.data.demo import create_demo_corpus
from tests.helpers import FAST_OVERRIDES, ROOT


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(directory).as_posix() for path in paths}


def test_installed_package_is_complete_and_runs_outside_the_checkout(tmp_path):
    source, site, working_directory = (tmp_path / name for name in ("source", "site", "work"))
    for name in ("anger", "conf"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", site, source], check=True
    )
    configs = {f"conf/{name}" for name in list_files(ROOT / "conf")}
    assert list_files(site / "anger") == list_files(ROOT / "anger") | configs

    def run_installed(*arguments):
        command, environment = (
            [site / "bin/anger", *arguments],
            os.environ | {"PYTHONPATH": str(site)},
        )
        return subprocess.check_output(command, cwd=working_directory, env=environment)

    (working_directory / "mine/experiment").mkdir(parents=True)
    (working_directory / "mine/experiment/ours.yaml").write_text(
        "# @package _global_\ndefaults: [pohjalainen2013, _self_]\nname: ours\nar: {r: 2}\n"
    )
    run_installed(
        "train", "--config-dir", "mine", "experiment=ours", *FAST_OVERRIDES, "output_dir=out"
    )
    assert b"r 2," in run_installed("info", "out/model.safetensors")
    assert str(site).encode() in run_installed("info", "compact")
    recording = create_demo_corpus()[0].path
    result = run_installed("detect", recording, "--model", "compact", "--format", "jsonl")
    assert json.loads(result)["status"] == "ok"
