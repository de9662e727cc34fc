import re
from pathlib import Path

import pytest

from anger.data.labels import apply_target_labels, describe_labels, get_target_name
from anger.data.utterance import Utterance
from anger.errors import AngerError


def create_corpus(labels):
    return [Utterance(Path(), "", label, False) for label in labels]


def classify_labels(labels, positive=None, **options):
    return [u.angry for u in apply_target_labels(create_corpus(labels), positive, **options)]


@pytest.mark.parametrize(
    "label",
    [
        *("very angry", "hot anger", "angry (shouting)", "cold_anger", "veryangry", "anger2"),
        *("ang", "neg", "fru", "frustration", "agnry", "angy", "furious"),
    ],
)
def test_apply_target_labels_rejects_ambiguous_label_unless_positive_is_given(label):
    labels = ["angry", label, "neutral"]
    with pytest.raises(AngerError, match=f"whether {re.escape(repr(label))}.*data.positive"):
        classify_labels(labels)
    assert classify_labels(labels, ["angry", label]) == [True, True, False]
    assert classify_labels(labels, ["angry"]) == [True, False, False]


def test_apply_target_labels_accepts_negations_and_other_emotions():
    labels = [
        *("not angry", "non-angry", "no_anger", "nonangry", "non-negative", "neutral (not angry)"),
        *("neu", "positive", "anxiety", "angst", "anguish", "trust", "anticipation", "false", "0"),
    ]
    assert classify_labels(["angry", *labels]) == [True] + [False] * len(labels)


@pytest.mark.parametrize("labels", [["0", "1", "2"], ["2", "1"], ["-1", "1", "0"], ["0.5", "1"]])
def test_apply_target_labels_rejects_nonbinary_numbers_unless_positive_is_given(labels):
    with pytest.raises(AngerError, match="cannot tell.*data.positive"):
        classify_labels(labels)
    assert classify_labels(labels, [1]) == [label == "1" for label in labels]


def test_apply_target_labels_rejects_unmatched_entry_if_all_are_required():
    labels = ["sadness", "anger"]
    with pytest.raises(AngerError, match=r"lists 'greif'.*sadness \(1\), anger \(1\)"):
        classify_labels(labels, ["sadness", "greif"])
    assert classify_labels(labels, ["sadness", "greif"], require_all=False) == [True, False]


def test_apply_target_labels_checks_labels_from_model_file():
    with pytest.raises(AngerError, match="whether 'sad' should count as sadness"):
        classify_labels(["sadness", "sad"], ["sadness"], require_all=False)
    with pytest.raises(AngerError, match="no label counts as sadness"):
        classify_labels(["joy"], ["sadness"], require_all=False)


@pytest.mark.parametrize(
    ("positive", "expected"),
    [(None, "angry"), (["upset", "Anger"], "angry"), ("joy", "joy"), (["fear", 5], "fear/5")],
)
def test_get_target_name_joins_labels_unless_one_is_anger(positive, expected):
    assert get_target_name(positive) == expected


def test_describe_labels_lists_every_label():
    labels = [f"label{index}" for index in range(30)]
    expected = ", ".join(f"{label} (1)" for label in labels)
    assert describe_labels(create_corpus(labels), "joy") == f"joy: none; not joy: {expected}"
