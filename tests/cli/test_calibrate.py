import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import anger
from anger.inference.recalibration import compute_utterance_score, fit_site_baseline
from tests.cli.conftest import UNSAFE_NAME
from tests.helpers import ROOT, create_demo_rows, run_cli_in_process, write_manifest


def test_calibrate_meets_false_alarm_rate_in_detection(run_command, tmp_path, capsys):
    rows, output = create_demo_rows(), tmp_path / "calibrated.safetensors"
    write_manifest(tmp_path / "m.csv", rows)
    arguments = ["calibrate", tmp_path / "m.csv", "--output", output, "--false-alarms"]
    run_command(*arguments, 0.01, status="needs at least 300")
    assert not output.exists()
    printed = run_command(*arguments, 0.25).out
    assert "optimistic" in printed  # the model was trained on these recordings
    run_command(*arguments, 0.25, status="exists")
    calibrated = anger.load(output)
    scores = np.array(
        [compute_utterance_score(calibrated.detect(row["path"]).turns) for row in rows]
    )
    angry = np.array([row["emotion"] == "anger" for row in rows])
    assert 0.22 < np.mean(scores[~angry] > calibrated.threshold) <= 0.25
    assert f"recall        {np.mean(scores[angry] > calibrated.threshold):.1%} (" in printed
    # Balanced logistic regression equalises the mean error probability of the two classes.
    error_probability = 1 / (1 + np.exp(np.where(angry, scores, -scores)))
    assert error_probability[angry].mean() == pytest.approx(
        error_probability[~angry].mean(), abs=0.02
    )
    run_cli_in_process("info", output)
    assert "for 25% false alarms on 144 utterances" in capsys.readouterr().out


def test_calibrate_meets_alarm_rate(run_command, calls, tmp_path):
    arguments = ["calibrate", calls, "--output", tmp_path / "calibrated", "--alarm-rate"]
    run_command(*arguments, 0.02, status="needs at least 150 turns")
    assert "excludes 1 unreadable" in run_command(*arguments, 0.5, status=1).err
    calibrated = anger.load(tmp_path / "calibrated")
    turns = [
        t for name in (UNSAFE_NAME, "a-calm.wav") for t in calibrated.detect(calls / name).turns
    ]
    assert np.mean([turn.angry for turn in turns]) == pytest.approx(0.5, abs=0.05)


def test_baseline_moves_threshold_with_median_score(run_command, call_model, tmp_path):
    paths = [row["path"] for row in create_demo_rows() if row["emotion"] != "anger"][:30]
    arguments = ["--baseline", "--output", tmp_path / "out"]
    run_command("calibrate", *paths[:19], *arguments, status="at least 20 recordings")
    assert "The median score is" in run_command("calibrate", *paths, *arguments).out
    original, calibrated = anger.load(call_model), anger.load(tmp_path / "out")
    median = np.median([compute_utterance_score(original.detect(path).turns) for path in paths])
    margin = original.threshold - float(original.model.baseline)
    assert margin > 0 and calibrated.threshold == pytest.approx(median + margin, abs=0.5)
    assert calibrated.threshold - float(calibrated.model.baseline) == pytest.approx(margin)


@pytest.mark.parametrize("offset", [-3, 0, 2])
def test_baseline_ignores_site_offset_and_keeps_long_angry_call(call_model, offset):
    model, rng = anger.load(call_model).model, np.random.default_rng(0)
    model.baseline.fill_(-3)
    model.threshold.fill_(0)
    # One caller is angry throughout, and has more turns than the 40 calm ones together.
    scores = offset + np.concatenate([rng.normal(-3, 1, 200), rng.normal(3, 1, 300)])
    fit_site_baseline(model, scores, np.repeat(np.arange(41), [5] * 40 + [300]))
    is_flagged = scores > float(model.threshold)
    assert is_flagged[:200].mean() < 0.02 and is_flagged[200:].mean() > 0.98


def test_baseline_is_refused_for_format_1_model(tmp_path):
    model = ROOT / "tests/compatibility/format_1/shipped_compact.safetensors"
    with pytest.raises(SystemExit, match="stores no baseline"):
        run_cli_in_process(
            "calibrate", tmp_path, "--baseline", "--model", model, "--output", tmp_path / "out"
        )


def test_calibrate_counts_repeated_file_once(run_command, calls, tmp_path):
    file, options = calls / "a-calm.wav", ["--output", tmp_path / "out", "--alarm-rate", 0.01]
    run_command("calibrate", file, file, *options, "--channel", 1, status="there are 4;")


def test_calibrate_uses_model_target_labels_by_default(run_command, sadness_target, tmp_path):
    swapped = {"anger": "sadness", "sadness": "anger"}
    rows = [row | {"emotion": swapped.get(row["emotion"], "neutral")} for row in create_demo_rows()]
    write_manifest(tmp_path / "m.csv", rows[:48])
    arguments = ["calibrate", tmp_path / "m.csv", "--false-alarms", 0.25, "--output"]
    output = run_command(*arguments, tmp_path / "a")
    assert "sadness: sadness (16); not sadness:" in output.err
    assert "of turns are sadness" in output.out
    run_command(*arguments, tmp_path / "b", "--positive", "sadnes", status="no utterance has")


def test_calibrate_excludes_test_split(run_command, tmp_path):
    rows = [
        row | {"split": "dev" if row["speaker"] in ("s01", "s02") else "test"}
        for row in create_demo_rows()
    ]
    write_manifest(tmp_path / "m.csv", rows)
    options = ["--false-alarms", 0.25, "--output", tmp_path / "out"]
    assert "Excluded 96 rows" in run_command("calibrate", tmp_path / "m.csv", *options).err
    assert "on 48 utterances" in anger.load(tmp_path / "out").model.provenance["calibrated"]


@pytest.mark.parametrize("create_link", [None, os.link, os.symlink])
@pytest.mark.parametrize("name", ["m.csv", "a.wav", "model", "shipped/compact.safetensors"])
def test_calibrate_never_replaces_input(
    run_command, call_model, tmp_path, monkeypatch, name, create_link
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("anger.cli.options.PRETRAINED_DIRECTORY", tmp_path / "shipped")
    Path("shipped").mkdir()
    for model in ("model", "shipped/compact.safetensors"):
        shutil.copy(call_model, model)
    shutil.copy(create_demo_rows()[0]["path"], "a.wav")
    write_manifest(Path("m.csv"), [{"path": "a.wav", "emotion": "anger"}])
    expected = Path(name).read_bytes()
    if create_link:
        create_link(name, "link")
    options = ["--model", "model", "--output", "link" if create_link else name, "--overwrite"]
    run_command("calibrate", "m.csv", "--false-alarms", 0.5, *options, status="would replace")
    if name != "m.csv":
        run_command("calibrate", ".", "--alarm-rate", 0.5, *options, status="would replace")
    assert Path(name).read_bytes() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m.csv", "--alarm-rate", 0.5], "require --false-alarms"),
        (["a.wav", "--alarm-rate", 0.5, "--positive", "x"], "require --false-alarms"),
        (["m.csv", "--false-alarms", 0.5, "--channel", 1], "require --alarm-rate"),
        (["m.csv", "--false-alarms", "2%"], 2),
        (["m.csv", "--false-alarms", 0.5, "--output", "compact"], "name of a shipped model"),
    ],
)
def test_calibrate_rejects_invalid_options(run_command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    run_command("calibrate", "--output", "out", *arguments, status=message)
    assert not list(tmp_path.iterdir())


def test_calibrate_weights_rows_by_inclusion_probability(run_command, call_model, tmp_path):
    rows, detector = create_demo_rows()[:48], anger.load(call_model)
    scores = [compute_utterance_score(detector.detect(row["path"]).turns) for row in rows]
    ranked = [rows[i] for i in np.argsort(scores)[::-1] if rows[i]["emotion"] != "anger"]
    # Without the unweighted first row, the next 20 are a quarter of the total weight.
    cells = ["", *["1"] * 20, *["0,2"] * 10, "0.1"]
    probabilities = {row["path"]: cell for row, cell in zip(ranked, cells, strict=True)}
    write_manifest(
        tmp_path / "m.csv",
        [row | {"inclusion_probability": probabilities.get(row["path"], "1")} for row in rows],
    )
    options = ["--false-alarms", 0.26, "--output", tmp_path / "out"]
    assert "Excluded 1 rows" in run_command("calibrate", tmp_path / "m.csv", *options).err
    calibrated = anger.load(tmp_path / "out")
    scores = [compute_utterance_score(calibrated.detect(r["path"]).turns) for r in ranked[20:22]]
    assert scores[0] > calibrated.threshold > scores[1]
