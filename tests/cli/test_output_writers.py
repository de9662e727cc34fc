import csv
import io
import json
from dataclasses import replace

import pytest
import torch

from anger.cli.output_writers import create_writer
from anger.inference import channel_scorer
from anger.inference.call_detector import CallDetector
from anger.inference.results import Result, Turn, build_result
from anger.models.detector import Detector
from examples.demo_calls import create_demo_call

BRANCHES = {"mfcc": {"frontend": {"kind": "mfcc"}, "backend": {"kind": "logistic"}}}
TURNS = [
    Turn(1, 0, 3, -2, False, speaker=1),
    Turn(1, 4, 9, 3, True, speaker=2),
    Turn(1, 10, 11, -2, False, speaker=1),
]


@pytest.fixture
def write_result(capsys):
    def write(turns, output_format, per_turn=False):
        writer = create_writer(output_format, ["a.wav"], "angry", per_turn, bool(turns[0].label))
        writer.write_result(build_result("a.wav", {1: turns}, Detector(8000, BRANCHES)))
        output = capsys.readouterr().out
        if output_format == "csv":
            return list(csv.DictReader(io.StringIO(output)))
        if output_format == "table":
            return [" ".join(line.split()) for line in output.splitlines()]
        return json.loads(output)

    return write


def test_every_format_names_speaker_of_verdict(write_result):
    assert write_result(TURNS, "table")[1:] == [
        "a.wav speaker 1 not angry -2.0 0:04 0 of 2",
        "a.wav speaker 2 ANGRY +3.0 0:05 1 of 1, at 0:04",
    ]
    assert write_result(TURNS, "table", True)[2] == "a.wav speaker 2 ANGRY +3.0 4.00 9.00"
    (row,) = write_result(TURNS, "csv")
    assert (row["angry"], row["speaker"], "label" in row) == ("1", "2", False)
    assert [row["speaker"] for row in write_result(TURNS, "csv", True)] == ["1", "2", "1"]
    result = write_result(TURNS, "jsonl")
    assert [(s["speaker"], s["angry"]) for s in result["speakers"]] == [(1, False), (2, True)]
    assert result["channels"] == [{"channel": 1, "score": result["score"], "angry": True}]
    assert "label" not in result and "label" not in result["turns"][0]


def test_every_format_shows_labels(write_result):
    labels = ["sadness", "anger", "joy"]
    turns = [replace(turn, label=label) for turn, label in zip(TURNS, labels, strict=True)]
    header, first, _ = write_result(turns, "table")
    assert "verdict label score" in header and "not angry sadness -2.0" in first
    assert "not angry joy -2.0" in write_result(turns, "table", True)[3]
    assert write_result(turns, "csv")[0]["label"] == "anger"
    assert [row["label"] for row in write_result(turns, "csv", True)] == labels
    result = Result.from_dict(write_result(turns, "jsonl"))
    assert (result.label, result.turns) == ("anger", turns)


def test_multiclass_turn_has_most_probable_label_and_target_log_odds(monkeypatch):
    model = Detector(8000, BRANCHES, class_names=["anger", "joy", "sadness"])
    model.target_name, model.target_labels = "anger", ["anger"]
    posteriors = torch.tensor([0.2, 0.7, 0.1])
    monkeypatch.setattr(
        channel_scorer, "score_speech", lambda _, clips: [posteriors.log().tolist()] * len(clips)
    )
    result = CallDetector(model).detect(create_demo_call(["neutral"])[0][0], 8000)
    (turn,) = result.turns
    assert (turn.label, result.label, turn.angry) == ("joy", "joy", False)
    assert turn.score == pytest.approx(float(posteriors[0].logit()), abs=1e-3)
