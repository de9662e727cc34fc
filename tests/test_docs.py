"""Runs every `bash` and `python` block. Those marked `sh` or `py` need the reader's own files."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anger.data.demo import create_demo_corpus
from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
INTERPRETERS = {"bash": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
PAGES_WITH_CODE = [page for page in PAGES if CODE_BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_code_blocks_run_without_deprecation_warnings(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shutil.copy(create_demo_corpus()[0].path, tmp_path / "call.wav")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "ANGER_CACHE": str(tmp_path / "cache"),
    }
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        process = subprocess.run(
            [*INTERPRETERS[language], code], cwd=tmp_path, env=environment, capture_output=True
        )
        assert process.returncode == 0, f"{code}\n{process.stderr.decode()}"
        assert b"deprecat" not in process.stderr.lower()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_api_reference_is_current():
    build_reference = runpy.run_path(ROOT / "docs/build_api_reference.py")["build_reference"]
    assert (ROOT / "docs/api.md").read_text("utf-8") == build_reference(), "run `make docs`"
