from pathlib import Path

from anger.data.utterance import Utterance
from anger.reporting.corpus_report import (
    compute_length_distributions,
    compute_pattern_fractions,
    encode_dialogs,
)
from tests.cli.test_corpus import DIALOGS, LABELS


def test_encode_dialogs_orders_turns():
    utterances = [
        Utterance(Path(), "", LABELS[letter], letter == "N", dialog=str(index), turn=turn)
        for index, letters in enumerate(DIALOGS)
        for turn, letter in reversed(list(enumerate(letters)))
    ]
    assert encode_dialogs(utterances) == DIALOGS


def test_compute_pattern_fractions_counts_only_negative_dialogs():
    fractions = compute_pattern_fractions(DIALOGS)
    assert {name: 4 * fraction for name, fraction in fractions.items()} == {
        "are always negative": 1,
        "start with a negative turn": 1,
        "have just one negative turn": 2,
        "end with a negative turn": 2,
        "end with 2 negative turns": 2,
        "end with 3 negative turns": 1,
        "calm down and end neutral": 1,
        "have an emphatic turn somewhere before a negative one": 2,
        "have an emphatic turn just before a negative one": 1,
    }
    assert compute_pattern_fractions(["n", "ne"]) == {}


def test_compute_length_distributions_normalises_each_class():
    distributions = compute_length_distributions(DIALOGS)
    assert distributions["neutral"] == [1 / 3, 1 / 3] + [0] * 18
    assert distributions["emphatic"][:4] == [0, 1, 0, 0]
    assert distributions["negative"][:4] == [0, 0, 0.5, 0.5]
