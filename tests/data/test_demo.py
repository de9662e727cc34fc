import numpy as np
import pytest

from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.errors import AngerError


def read_file_bytes(corpus):
    return [utterance.path.read_bytes() for utterance in corpus]


def test_create_demo_corpus_gives_every_speaker_all_emotions():
    corpus = create_demo_corpus(speakers=3, utterances=6)
    assert len(set(read_file_bytes(corpus))) == 18
    assert len({(u.speaker, u.emotion) for u in corpus}) == 3 * 5
    assert all(u.angry == (u.emotion == "anger") for u in corpus)
    for utterance in corpus:
        samples, rate = read_utterance(utterance)
        assert rate == 16000 and 1 < len(samples) / rate < 3
        assert 0.2 < np.abs(samples).max() < 0.9


def test_create_demo_corpus_is_deterministic_given_seed(tmp_path, monkeypatch):
    first = read_file_bytes(create_demo_corpus(1, 2, 2))
    monkeypatch.setenv("ANGER_CACHE", str(tmp_path))
    assert read_file_bytes(create_demo_corpus(1, 2, 2)) == first
    assert not set(read_file_bytes(create_demo_corpus(2, 2, 2))) & set(first)


def test_create_demo_corpus_rewrites_only_missing_files():
    unchanged, deleted = corpus = create_demo_corpus(3, 1, 2)
    expected, inode = read_file_bytes(corpus), unchanged.path.stat().st_ino
    deleted.path.unlink()
    assert read_file_bytes(create_demo_corpus(3, 1, 2)) == expected
    assert unchanged.path.stat().st_ino == inode


def test_create_demo_corpus_separates_anger_from_neutral_but_not_from_joy():
    corpus = create_demo_corpus()

    def compute_brightness(emotion):
        waveforms = (read_utterance(u)[0] for u in corpus if u.emotion == emotion)
        return np.array([np.diff(samples).std() / samples.std() for samples in waveforms])

    assert np.median(compute_brightness("anger")) > np.quantile(compute_brightness("neutral"), 0.9)
    assert np.quantile(compute_brightness("anger"), 0.25) < np.quantile(
        compute_brightness("joy"), 0.9
    )


def test_create_demo_corpus_rejects_zero_speakers():
    with pytest.raises(AngerError, match="speakers=0"):
        create_demo_corpus(speakers=0)
