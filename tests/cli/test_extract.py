import json

import numpy as np
import pytest
import soundfile

import anger
from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from tests.helpers import create_demo_rows, read_csv, run_cli_in_process, write_manifest


@pytest.fixture
def rows():
    return [row | {"sex": "f"} for row in create_demo_rows()[:8]]


@pytest.fixture
def run_extract(rows, tmp_path):
    def run_command(*overrides, manifest="corpus.csv"):
        data = write_manifest(tmp_path / manifest, rows)
        run_cli_in_process("extract", *data, *overrides, f"output_dir={tmp_path}")
        with np.load(tmp_path / "features.npz") as arrays:
            return [(row, arrays[row["key"]]) for row in read_csv(tmp_path / "index.csv")]

    return run_command


def test_arrays_are_the_front_end_output_of_indexed_utterances(run_extract, rows, tmp_path):
    exported = run_extract("frontend=mfcc", "frontend.cepstra=5", "frontend.hop_seconds=0.02")
    frontend = anger.MFCC(16000, cepstra=5, hop_seconds=0.02)
    for (row, frames), source, utterance in zip(exported, rows, create_demo_corpus(), strict=False):
        np.testing.assert_allclose(
            frames, frontend(read_utterance(utterance)[0][None])[0], atol=1e-3
        )
        assert {name: row[name] for name in source} == {k: str(v) for k, v in source.items()}
        assert int(row["frames"]) == len(frames)
    assert len(exported) == len(rows)
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert (settings["sample_rate"], settings["branches"]["cepstra"]["features"]) == (16000, 18)


def test_every_branch_is_exported_and_silence_has_no_frames(run_extract, rows, tmp_path):
    rows[0]["path"] = tmp_path / "silent.wav"
    soundfile.write(rows[0]["path"], np.zeros(8000), 8000)
    exported = run_extract("experiment=neiberg2008_gmm", "channel=telephone")
    assert len({(row["path"], row["branch"]) for row, _ in exported}) == 2 * len(rows)
    assert {row["condition"] for row, _ in exported} == {"telephone"}
    assert exported[0][1].shape == (0, 39)
    assert not np.allclose(exported[1][1], exported[1 + len(rows)][1])


def test_other_features_are_replaced_only_with_overwrite(run_extract):
    run_extract("frontend=mfcc")
    run_extract("frontend=mfcc")
    with pytest.raises(SystemExit, match="comes from other settings.*overwrite=true"):
        run_extract("frontend=summary")
    assert run_extract("model=compact", "overwrite=true")[0][1].shape == (1, 2283)


def test_speech_is_selected_with_the_detectors_vad_settings(run_extract):
    overrides = ["frontend=mfcc", "detector.speech_only=true", "overwrite=true"]
    default_count, strict_count = (
        sum(len(frames) for _, frames in run_extract(*overrides, *vad))
        for vad in ([], ["detector.vad.onset_threshold=0.99", "detector.vad.offset_threshold=0.99"])
    )
    assert strict_count < default_count


def test_manifest_named_as_the_index_is_kept(run_extract, tmp_path):
    with pytest.raises(SystemExit, match="index.csv is an input"):
        run_extract("overwrite=true", manifest="index.csv")
    assert "key" not in read_csv(tmp_path / "index.csv")[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["ar.r=2"], "ar.r has no effect"),
        (["model=compact", "frontend=mfcc"], "frontend has no effect"),
        (["-m", "frontend=mfcc,lp_mfcc"], "extract cannot sweep"),
    ],
)
def test_ineffective_overrides_are_rejected(run_extract, overrides, message):
    with pytest.raises(SystemExit, match=message):
        run_extract(*overrides)
