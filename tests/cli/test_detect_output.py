"""`anger detect --output`. Most tests replace the scoring with a function of the file's bytes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anger.inference.result_file import open_result_file
from anger.inference.results import Result
from anger.models.serialization import load_model, save_model

OUTPUT = Path("results.jsonl")


@pytest.fixture
def run_batch(run_command, tmp_path, monkeypatch):
    """Create `calls/{a,b,c}.wav`, and return a function that gives the names that a run scored."""
    monkeypatch.chdir(tmp_path)
    Path("calls").mkdir()
    for score, name in enumerate("abc"):
        Path(f"calls/{name}.wav").write_text(str(score))
    scored = []

    def detect_files(detector, paths, channel, on_result, speaker):
        for path in paths:
            scored.append(path)
            text = Path(path).read_text() if Path(path).is_file() else ""
            result = Result(path, "ok", int(text)) if text else Result(path, "error", message="bad")
            on_result(result)

    def run_and_list(*arguments, status=None):
        scored.clear()
        run_command("detect", *(arguments or ["calls"]), "--output", OUTPUT, status=status)
        return [Path(path).name for path in scored]

    monkeypatch.setattr("anger.inference.batch.detect_files", detect_files)
    return run_and_list


def read_scores():
    records = [json.loads(line) for line in OUTPUT.read_text().splitlines()]
    return sorted((record["path"], record["score"]) for record in records)


def test_output_extends_printed_json_and_rerun_imports_no_torch(
    run_command, calls, call_model, tmp_path
):
    arguments = [calls / "a-calm.wav", calls / "silent.wav", "--output", tmp_path / "r.jsonl"]
    printed = run_command("detect", *arguments, "--format", "jsonl").out.splitlines()
    content = (tmp_path / "r.jsonl").read_text()
    for line, expected in zip(content.splitlines(), printed, strict=True):
        record = json.loads(line)
        assert record.items() >= json.loads(expected).items()
        assert record["model"] == "model.safetensors"
        assert record["threshold"] == float(load_model(call_model).threshold)
    command = [sys.executable, "-X", "importtime", "-m", "anger", "detect", "--model", call_model]
    log = subprocess.run([*command, *arguments], capture_output=True, text=True, check=True).stderr
    assert "0 scored, 2 unchanged, 0 failed" in log
    assert not {line.split()[-1] for line in log.splitlines()} & {"torch", "numpy", "av"}
    assert (tmp_path / "r.jsonl").read_text() == content


def test_rerun_follows_new_changed_moved_copied_and_deleted_files(run_batch):
    assert run_batch() == ["a.wav", "b.wav", "c.wav"]
    status = Path("calls/a.wav").stat()
    Path("calls/a.wav").write_text("7")  # the same size, and then the same modification time
    os.utime("calls/a.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    Path("calls/b.wav").rename("calls/moved.wav")
    shutil.copy("calls/moved.wav", "calls/copy.wav")
    Path("calls/c.wav").rename("calls/c.ulaw")  # the suffix selects the codec
    assert run_batch() == ["a.wav", "c.ulaw"]
    Path("calls/c.ulaw").unlink()
    assert run_batch() == []
    assert read_scores() == [("calls/a.wav", 7), ("calls/copy.wav", 1), ("calls/moved.wav", 1)]


def test_rerun_lists_file_once_under_any_spelling(run_batch):
    run_batch("calls", "./calls/a.wav")
    Path("link").symlink_to("calls")
    assert run_batch("link", Path("calls").absolute()) == []
    assert read_scores() == [("link/a.wav", 0), ("link/b.wav", 1), ("link/c.wav", 2)]


def test_rerun_keeps_current_lines_of_other_inputs(run_batch):
    run_batch()
    Path("d.wav").write_text("3")
    Path("calls/a.wav").write_text("9")
    Path("calls/b.wav").unlink()
    assert run_batch("d.wav") == ["d.wav"]
    assert read_scores() == [("calls/c.wav", 2), ("d.wav", 3)]


def test_rerun_keeps_lines_of_unmounted_directory(run_batch):
    run_batch()
    expected = read_scores()
    Path("calls").rename("unmounted")
    Path("calls").mkdir()
    run_batch(status=1)
    Path("calls").rmdir()
    Path("unmounted").rename("calls")
    assert run_batch() == []
    assert read_scores() == expected


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_rerun_reuses_lines_after_tree_is_transferred(run_batch, tmp_path, monkeypatch, transfer):
    run_batch()
    expected = read_scores()
    transfer("calls", "new/calls")
    shutil.copy(OUTPUT, "new")
    monkeypatch.chdir(tmp_path / "new")
    assert run_batch() == []
    assert read_scores() == expected


def test_rerun_scores_again_for_other_model_options_or_code(run_batch, call_model, monkeypatch):
    run_batch()
    shutil.copy(call_model, "model")
    assert run_batch("calls", "--model", "model", "--turns") == []
    model = load_model(call_model)
    model.threshold += 1
    save_model(model, "model")
    assert len(run_batch("calls", "--model", "model")) == 3
    assert len(run_batch("calls", "--model", "model", "--channel", 1)) == 3
    assert len(run_batch("calls", "--model", "model", "--speaker", 1)) == 3
    monkeypatch.setattr("anger.cli.detect.compute_code_digest", lambda: "another release")
    assert len(run_batch("calls", "--model", "model", "--speaker", 1)) == 3
    assert len(read_scores()) == 3


def test_rerun_retries_errors(run_batch):
    Path("calls/b.wav").write_text("")
    run_batch(status=1)
    assert run_batch(status=1) == ["b.wav"]
    assert read_scores() == [("calls/a.wav", 0), ("calls/b.wav", None), ("calls/c.wav", 2)]


def test_rerun_completes_file_that_was_cut_at_any_byte(run_batch, monkeypatch, call_model):
    run_batch()
    content = OUTPUT.read_bytes()
    line_length = content.index(b"\n") + 1
    for size in (0, 1, 15, line_length - 2, line_length - 1, line_length, line_length + 40):
        OUTPUT.write_bytes(content[:size] + b"\0" * 9 * (size > line_length))
        assert len(run_batch()) == (3 if size < line_length - 1 else 2)
        assert OUTPUT.read_bytes() == content


@pytest.mark.parametrize("option", [["--model", "absent"], ["--channel", 1, "--device", "abacus"]])
def test_unusable_option_leaves_results(run_batch, option):
    run_batch()
    content = OUTPUT.read_bytes()
    run_batch("calls", *option, status=option[-1])
    assert OUTPUT.read_bytes() == content


def test_rewrite_keeps_mode_and_link(run_batch):
    OUTPUT.symlink_to("target.jsonl")
    run_batch()
    OUTPUT.chmod(0o600)
    Path("calls/a.wav").unlink()
    run_batch()
    assert OUTPUT.is_symlink() and OUTPUT.stat().st_mode & 0o777 == 0o600
    assert len(read_scores()) == 2


@pytest.mark.parametrize(
    "content",
    ["notes", "notes\n", '{"path": "a.wav", "status": "ok"}', "[1]\n", '{"id": 1', "\0\0"],
)
def test_output_never_replaces_other_file(run_batch, content):
    OUTPUT.write_text(content)
    assert run_batch("calls", "--overwrite", status="line 1: not written by") == []
    assert OUTPUT.read_text() == content


def test_output_refuses_second_writer(run_batch):
    with open_result_file(OUTPUT):
        assert run_batch(status="another run is writing") == []
    assert len(run_batch()) == 3
