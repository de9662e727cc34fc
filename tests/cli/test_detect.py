import csv
import io
import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import anger
from anger.audio.samples import read_raw_samples
from anger.models import serialization
from anger.models.detector import Detector
from examples.demo_calls import create_demo_call
from tests.cli.conftest import UNSAFE_NAME
from tests.helpers import run_cli_in_process


@pytest.mark.parametrize("threads", [1, 3])
def test_detect_keeps_input_order_and_continues_after_errors(run_command, calls, threads):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        output = run_command(
            "detect", calls, calls / "absent.wav", "--format", "jsonl", status=1
        ).out
    finally:
        torch.set_num_threads(thread_count)
    results = [json.loads(line) for line in output.splitlines()]
    assert [r["status"] for r in results] == ["ok", "ok", "error", "no_speech", "error"]
    assert [r["angry"] for r in results] == [True, False, False, False, False]
    assert " ".join(results[0]) == "path status score angry speech_seconds channels speakers turns"
    assert "broken.wav" in results[2]["message"]


def test_detect_escapes_file_names(run_command, calls, monkeypatch):
    monkeypatch.chdir(calls)
    (row,) = csv.DictReader(io.StringIO(run_command("detect", UNSAFE_NAME, "--format", "csv").out))
    escaped_name = UNSAFE_NAME.replace("\x1b", r"\x1b")
    assert (row["path"], row["angry"], row["channel"]) == (f"'{escaped_name}", "1", "1")
    table = run_command("detect", UNSAFE_NAME, "--channel", 1).out
    assert "ANGRY" in table
    assert "\x1b" not in table
    assert len(run_command("detect", UNSAFE_NAME, "--turns").out.splitlines()) == 1 + int(
        row["turns"]
    )


@pytest.mark.parametrize("options", [[], ["--turns"]])
@pytest.mark.parametrize("output_format", ["table", "csv", "jsonl"])
def test_detect_prints_no_control_characters(run_command, calls, tmp_path, output_format, options):
    name = "\x1b[2J\x9b\r\x07"
    for source in ("silent.wav", "broken.wav", "notes.txt"):
        shutil.copy(calls / source, tmp_path / f"{name}{source}")
    options = [*options, "--format", output_format, "--report", tmp_path / f"{name}.html"]
    output = run_command("detect", tmp_path, *options, status=1)
    assert (output.out + output.err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--channel", 0], "from 1"), (["-\x1b[2J.wav"], r"\x1b[2J")]
)
def test_detect_parser_prints_escaped_error(run_command, arguments, message):
    assert message in run_command("detect", "a.wav", *arguments, status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-"], "require --encoding"),
        (["-", "a.wav", "--encoding", "ulaw"], "takes no files"),
        (["a.wav", "--sample-rate", 8000], "standard input"),
        (["a.wav", "--sample-rate", 0], "standard input"),
        (["a.wav", "--report", "b.wav"], "calls.html"),
        (["a.wav", "--output", "b.csv"], "results.jsonl"),
        (["-", "--encoding", "ulaw", "--output", "b.jsonl"], "takes no files"),
        (["a.wav", "--device", "abacus"], "not supported"),
        (["a.wav", "--device", "mps"], "float64"),
        (["a.wav", "--device", "meta"], "not supported"),
        (["a.wav", "--device", "cuda:99"], "not available"),
    ],
)
def test_detect_rejects_invalid_options(run_command, arguments, message):
    run_command("detect", *arguments, status=message)


@pytest.mark.parametrize("encoding", ["ulaw", "alaw", "s16le"])
def test_read_raw_samples_matches_soundfile_for_odd_read_sizes(encoding, monkeypatch):
    monkeypatch.setattr("anger.audio.samples._READ_BYTES", 7)
    raw_format = {"format": "RAW", "subtype": encoding.replace("s16le", "pcm_16").upper()}
    file = io.BytesIO()
    soundfile.write(file, np.linspace(-1, 1, 999), 8000, **raw_format)
    source = io.BufferedReader(io.BytesIO(file.getvalue()))
    file.seek(0)
    expected, _ = soundfile.read(file, dtype="int16", samplerate=8000, channels=1, **raw_format)
    np.testing.assert_array_equal(
        np.concatenate(list(read_raw_samples(source, encoding))), expected
    )


def test_detect_stdin_prints_turn_before_eof_without_training_imports(call_model, tmp_path):
    samples = (create_demo_call(["anger"])[0][0] * 32767).astype("<i2")
    command = [sys.executable, "-X", "importtime", "-m", "anger", "detect", "-", "--model"]
    command += [call_model, "--encoding", "s16le", "--format", "jsonl"]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stdin=-1, stdout=-1, stderr=log) as process,
    ):
        process.stdin.write(samples.tobytes())
        process.stdin.flush()
        assert select.select([process.stdout], [], [], 60)[0], "no line while the input is open"
        turn = json.loads(process.stdout.readline())
    assert process.returncode == 0
    (expected,) = anger.load(call_model).detect(samples, 8000).turns
    assert (turn["end"], turn["angry"]) == (expected.end, True)
    imported = {line.split()[-1] for line in (tmp_path / "log").read_text().splitlines() if line}
    assert "torch" in imported
    assert not imported & {"lightning", "hydra", "sklearn", "matplotlib", "scipy"}


def test_load_fails_without_pretrained_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    frontend = {"kind": "encoder", "model": "nobody/nothing", "width": 4, "digest": "0" * 64}
    model = Detector(8000, {"encoder": {"frontend": frontend, "backend": {"kind": "logistic"}}})
    serialization.save_model(model, tmp_path / "model")
    with pytest.raises(anger.AngerError, match="could not download"):
        anger.load(tmp_path / "model")


def test_detect_shows_model_target_in_every_format(run_command, calls, sadness_target, tmp_path):
    files, page = [calls / UNSAFE_NAME, calls / "broken.wav"], tmp_path / "page.html"
    table = run_command("detect", *files, "--report", page, status=1).out
    assert all(text in table for text in ("SADNESS  ", "not sadness  ", "sadness turns"))
    assert "angry" not in table.lower()
    assert all(text in page.read_text() for text in ("Sadness in calls", ">Not sadness "))
    output = run_command("detect", *files, "--format", "jsonl", status=1).out
    results = [json.loads(line) for line in output.splitlines()]
    assert [(r["target"], r["angry"]) for r in results] == [("sadness", True), ("sadness", False)]
    for options in ([], ["--turns"]):
        output = run_command("detect", files[0], "--format", "csv", *options).out
        assert {row["target"] for row in csv.DictReader(io.StringIO(output))} == {"sadness"}


def test_detect_stdin_shows_model_target(run_command, sadness_target, monkeypatch):
    samples = (create_demo_call(["anger"])[0][0] * 32767).astype("<i2").tobytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(samples))))
    output = run_command("detect", "-", "--encoding", "s16le", "--format", "jsonl")
    assert json.loads(output.out)["target"] == "sadness"
    assert "SADNESS" in output.err


def test_info_shows_model_target(call_model, sadness_target, capsys):
    run_cli_in_process("info", call_model)
    assert "a higher score is sadness" in capsys.readouterr().out


def test_detect_turns_reports_files_without_turns(run_command, calls):
    files = [calls / "silent.wav", calls / "broken.wav"]
    _, silent, broken = run_command("detect", *files, "--turns", status=1).out.splitlines()
    assert silent.endswith("no speech") and broken.endswith("error")
    output = run_command("detect", *files, "--turns", "--format", "csv", status=1)
    assert output.out == "path,channel,start,end,score,angry,speaker\n"
    assert f"{files[0]}: no speech" in output.err and f"error: {files[1]}" in output.err


def test_detect_follows_links_and_reports_unreadable_paths(
    run_command, calls, tmp_path, monkeypatch
):
    root, outside = tmp_path / "root", tmp_path / "outside"
    for directory in (root / "locked", outside):
        directory.mkdir(parents=True)
    shutil.copy(calls / "silent.wav", outside)
    (root / "linked").symlink_to(outside)
    (root / "dangling.wav").symlink_to(tmp_path / "absent")
    (root / "call.g729").touch()
    list_directory = Path.iterdir

    def deny_locked_directory(path):  # file modes do not restrict the root user
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return list_directory(path)

    monkeypatch.setattr(Path, "iterdir", deny_locked_directory)
    output = run_command("detect", root, "--format", "jsonl", status=1)
    results = [json.loads(line) for line in output.out.splitlines()]
    assert {os.path.relpath(r["path"], root): r["status"] for r in results} == {
        "dangling.wav": "error",
        "linked/silent.wav": "no_speech",
        "locked": "error",
    }
    assert "locked: Permission denied" in output.err
    assert ".g729 (1)" in output.err


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_detect_report_never_replaces_input(run_command, calls, call_model, tmp_path, create_link):
    model = shutil.copy(call_model, tmp_path / "model")
    for index, source in enumerate([calls / "silent.wav", model]):
        create_link(source, page := tmp_path / f"{index}.html")
        options = ["--model", model, "--report", page, "--overwrite"]
        run_command("detect", calls, *options, status="would replace the input")
        assert page.samefile(source)


def test_detect_report_rejects_special_file(run_command, calls, tmp_path):
    os.mkfifo(page := tmp_path / "page.html")
    run_command("detect", calls, "--report", page, "--overwrite", status="special file")
