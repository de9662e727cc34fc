import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

from anger import MFCC, AngerError
from anger.data import cache, store
from anger.data.digests import compute_code_digest
from anger.data.utterance import Utterance
from anger.data.variants import AudioVariant
from anger.simulation.channel import Condition
from tests.helpers import run_cli_in_process, run_fast


def write_noise(path, seed):
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, 8000), 8000)


@pytest.fixture
def read_features(tmp_path, monkeypatch):
    monkeypatch.setenv("ANGER_CACHE", str(tmp_path / "cache"))
    write_noise(tmp_path / "a.wav", 0)
    write_noise(tmp_path / "noise.wav", 1)

    def read_through_store(seed=0, snr=10, codec="ulaw", filters=24, end=None, count=1):
        feature_store = store.FeatureStore(
            [Utterance(tmp_path / "a.wav", "a", "anger", True, end=end)] * count,
            [(MFCC(8000, filters), {"kind": "mfcc", "filters": filters})],
            store.Preprocessing(8000, 8000, speech_only=False),
        )
        variant = AudioVariant(Condition("c", codec, str(tmp_path / "noise.wav"), snr), seed)
        feature_store.fill_shard(feature_store.shards[0], [variant])
        return torch.cat(feature_store.get_frames(0, variant))

    return read_through_store


def test_parallel_jobs_extract_a_shard_once(read_features):
    with mock.patch.object(store, "extract_features", wraps=store.extract_features) as spy:
        results = list(ThreadPoolExecutor(4).map(lambda _: read_features(), range(8)))
    assert spy.call_count == 1
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"snr": 0}, {"codec": "gsm"}, {"filters": 20}, {"end": 0.5}]
)
def test_changed_setting_invalidates_the_entry(read_features, change):
    assert not torch.equal(read_features(), read_features(**change))


@pytest.mark.parametrize(
    ("method", "value"), [("get_weights_identity", {"digest": "other"}), ("get_precision", "int8")]
)
def test_changed_weights_or_precision_invalidate_the_entry(read_features, method, value):
    read_features()
    with mock.patch.object(MFCC, method, return_value=value):
        read_features()
    assert len(cache.list_entries()) == 2


@pytest.mark.parametrize("name", ["a.wav", "noise.wav"])
def test_changed_file_with_the_same_size_and_mtime_invalidates_the_entry(
    read_features, name, tmp_path
):
    before, status = read_features(), (tmp_path / name).stat()
    write_noise(tmp_path / name, 5)
    os.utime(tmp_path / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not torch.equal(read_features(), before)


@pytest.mark.parametrize("name", ["a.wav", "noise.wav"])
def test_file_replaced_between_hashing_and_decoding_is_not_cached(read_features, name, tmp_path):
    read_utterance = store.read_utterance

    def replace_and_read(utterance):
        write_noise(tmp_path / name, 5)
        return read_utterance(utterance)

    with (
        mock.patch.object(store, "read_utterance", replace_and_read),
        pytest.raises(AngerError, match="changed during the run"),
    ):
        read_features()
    assert not cache.list_entries()


def test_shard_of_long_recordings_is_decoded_in_chunks(read_features, monkeypatch):
    expected = read_features().repeat(5, 1)
    monkeypatch.setattr(store, "_CHUNK_SAMPLES", 10_000)
    with mock.patch.object(store, "extract_features", wraps=store.extract_features) as spy:
        torch.testing.assert_close(read_features(count=5), expected, atol=1e-4, rtol=0)
    assert [len(call.args[1]) for call in spy.call_args_list] == [2, 2, 1]


def test_damaged_entry_is_extracted_again(read_features, tmp_path):
    before = read_features()
    (entry,) = (tmp_path / "cache").rglob("*.safetensors")
    entry.write_bytes(entry.read_bytes()[:500])
    assert torch.equal(read_features(), before)


def test_size_limit_evicts_old_entries_but_not_the_current_runs(
    read_features, tmp_path, monkeypatch
):
    read_features()
    ((*_, old_entry),) = cache.list_entries()
    os.utime(old_entry, (0, 0))
    foreign_file = old_entry.with_name("mine.safetensors")
    foreign_file.touch()
    monkeypatch.setenv("ANGER_CACHE_GB", "0")
    run_fast("train", tmp_path)
    assert not old_entry.exists()
    assert len(cache.list_entries()) == 3
    run_cli_in_process("cache", "--clear")
    assert not cache.list_entries()
    assert foreign_file.exists()


@pytest.mark.parametrize(
    ("edited", "affects_features"),
    [("features/mfcc.py", True), ("simulation/noise.py", True), ("models/ar.py", False)],
)
def test_code_digest_covers_the_edited_file(edited, affects_features):
    def compute_digests(edited_suffix):
        def compute_fake_digest(path):
            return str(path.as_posix().endswith(edited_suffix))

        with mock.patch("anger.data.digests.compute_file_digest", compute_fake_digest):
            return [
                compute_code_digest.__wrapped__(features_only) for features_only in (False, True)
            ]

    before, after = compute_digests("nothing"), compute_digests(edited)
    assert [a != b for a, b in zip(before, after, strict=True)] == [True, affects_features]
