import shutil

import numpy as np
import pytest
import soundfile

from anger.data.manifest import read_manifests, read_with_durations
from anger.errors import AngerError


@pytest.fixture
def read_rows(tmp_path):
    samples = np.random.default_rng(0).integers(-9000, 9000, 4 * 8000, np.int16)
    modified = np.append(samples[:-1], samples[-1] + 1)
    for name, content in {
        "x.wav": samples,
        "x.flac": samples,
        "stereo.wav": np.column_stack([modified, samples]),
        "modified.wav": modified,
        "silent.wav": 0 * samples,
        "silent.flac": 0 * samples,
    }.items():
        soundfile.write(tmp_path / name, content, 8000)
    shutil.copy(tmp_path / "x.wav", tmp_path / "x (1).wav")
    with soundfile.SoundFile(tmp_path / "tagged.wav", "w", 8000, 1, "PCM_24") as file:
        file.title = "A title"
        file.write(samples)

    def read_rows(*rows):
        header = "label,path,speaker,split,start,end,channel,dialog"
        (tmp_path / "m.csv").write_text("\n".join([header, *(f"anger,{row}" for row in rows)]))
        return read_manifests(tmp_path / "m.csv")

    return read_rows


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ("x.wav,a,train", "x (1).wav,b,test", "splits are test and train"),
        ("x.wav,a", "x (1).wav,b", "speakers are 'b' and 'a'"),
        ("x.wav", "x (1).wav", "no speaker or dialog in common"),
        ("x.wav,a", "x.flac,b", "speakers"),
        ("x.wav,a", "tagged.wav,b", "speakers"),
        ("x.wav,a", "stereo.wav,b,,,,2", "speakers"),
        ("x.wav,a,,0,2", "x.wav,b,,1,3", "speakers"),
        ("x.wav,a", "x.flac,b,,1,1.1", "speakers"),
        ("x.wav,a,train,0,2", "x.wav,a,dev,1,3", "splits"),
        ("x.wav,,,0,2,,d1", "x.wav,,,1,3,,d2", "no speaker or dialog in common"),
    ],
)
def test_read_manifests_rejects_audio_shared_across_folds(read_rows, first, second, reason):
    with pytest.raises(AngerError, match=f"line 3: .* shares .*line 2, but .*{reason}"):
        read_rows(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x.wav,a", "modified.wav,b"),
        ("x.wav,a", "x.flac,a"),
        ("silent.wav,a", "silent.flac,b"),
        ("stereo.wav,a,,,,1", "stereo.wav,b,,,,2"),
        ("x.wav,a,,0,2", "x.wav,a,,1,3"),
        ("x.wav,,,0,2", "x.wav,,,1,3"),
        ("x.wav,a,,0,2.1", "x.wav,b,,1.9,4"),
    ],
)
def test_read_manifests_accepts_rows_that_cannot_leak(read_rows, first, second):
    assert len(read_rows(first, second)) == 2


def test_read_manifests_finds_the_same_overlaps_as_pairwise_comparison(read_rows):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(40):
        bounds = {tuple(np.sort(rng.choice(9, 2, replace=False)) / 2) for _ in range(3)}
        rows = [(rng.choice(["a", "a", "b"]), start, end) for start, end in sorted(bounds)]
        expected = any(a[0] != b[0] and a[1] < b[2] and b[1] < a[2] for a in rows for b in rows)
        try:
            read_rows(*(f"x.wav,{speaker},,{start},{end}" for speaker, start, end in rows))
        except AngerError as error:
            assert expected and "shares" in str(error)
        else:
            assert not expected
        outcomes.add(expected)
    assert outcomes == {True, False}


def test_read_with_durations_accepts_real_two_channel_calls(real_data):
    assert len(read_with_durations(real_data / "harper" / "manifest.csv")) == 2539
