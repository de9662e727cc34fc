from pathlib import Path

import numpy as np
import pytest

from anger import AngerError
from anger.data.adaptation import find_references
from anger.data.folds import assign_speaker_groups, create_evaluation_folds
from anger.data.utterance import Utterance


def create_utterance(number, emotion="neutral", **fields):
    return Utterance(Path(f"/{number}.wav"), str(number), emotion, emotion == "anger", **fields)


def create_dialog_corpus(seed, named):
    rng = np.random.default_rng(seed)
    dialogs = rng.integers(60, size=400)
    return [
        create_utterance(
            i, rng.choice(["anger", "joy", "neutral"]), dialog=str(d), speaker=str(d // 5) * named
        )
        for i, d in enumerate(dialogs)
    ]


@pytest.mark.parametrize("scheme", ["speaker", 2, 5, "holdout"])
@pytest.mark.parametrize("named", [True, False])
def test_folds_share_no_speaker_or_dialog(scheme, named):
    utterances = create_dialog_corpus(0, named)
    folds = create_evaluation_folds(utterances, scheme, seed=1)
    for fold in folds:
        sides = [
            {utterances[i].speaker or utterances[i].dialog for i in s}
            for s in (fold.train, fold.test)
        ]
        assert not sides[0] & sides[1]
        assert len(fold.train) + len(fold.test) == 400
    tested = np.concatenate([fold.test for fold in folds])
    if scheme == "holdout":
        assert 100 < len(tested) < 170
    else:
        assert sorted(tested) == list(range(400))


def test_row_without_speaker_is_grouped_with_its_dialog():
    rows = [
        create_utterance(0, speaker="a", dialog="1"),
        create_utterance(1, dialog="1"),
        create_utterance(2, speaker="a", dialog="2"),
    ]
    groups = assign_speaker_groups(
        [
            *rows,
            create_utterance(3, speaker="b", dialog="2"),
            create_utterance(4),
            create_utterance(4),
        ]
    )
    assert groups.tolist() == [0, 0, 0, 1, 2, 2]


@pytest.mark.parametrize("key", ["speaker", "dialog"])
def test_given_split_with_a_leak_is_refused(key):
    rows = [
        create_utterance(0, split="train", **{key: "x"}),
        create_utterance(1, split="test", **{key: "x"}),
    ]
    with pytest.raises(AngerError, match=f"{key} x in both train and test"):
        create_evaluation_folds(rows, "given", 0)


@pytest.mark.parametrize("scheme", [1, 13, "loso", "given"])
def test_impossible_folds_are_refused(scheme):
    with pytest.raises(AngerError, match="folds"):
        create_evaluation_folds(create_dialog_corpus(0, True), scheme, 0)


def test_find_references_returns_the_first_neutral_turn():
    turns = [("a", 3, "neutral"), ("a", 1, "emphatic"), ("a", 2, "neutral"), ("b", 1, "anger")]
    rows = [
        create_utterance(i, emotion, dialog=d, turn=t) for i, (d, t, emotion) in enumerate(turns)
    ]
    assert find_references(rows).tolist() == [2, 2, 2, -1]
