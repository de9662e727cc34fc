import sys
from itertools import product
from pathlib import Path

import soundfile

from examples.demo_calls import create_demo_call
from recipes import corpora
from tests.helpers import read_csv, write_manifest


def test_main_writes_disjoint_splits_and_only_training_sounds(tmp_path, monkeypatch):
    data, output = tmp_path / "data", tmp_path / "output"
    speech = [{"path": f"{n}.wav", "speaker": n // 2, "emotion": "anger"} for n in range(20)]
    sounds = [{"path": f"{fold}-dog.wav"} for fold in (1, 2, 3)]
    for name in corpora.CORPORA:
        (data / name).mkdir(parents=True)
        write_manifest(data / name / "manifest.csv", sounds if name == "esc10" else speech)
    call = create_demo_call(["neutral"] * 2)[0]
    soundfile.write(data / "harper" / "train.wav", call.T, 8000)
    sides = [
        {"path": f"{split}.wav", "speaker": f"{split}{channel}", "emotion": "polite"}
        | {"split": split, "channel": channel, "start": 99}
        for split, channel in product(["train", "test"], [1, 2])
    ]
    write_manifest(data / "harper" / "manifest.csv", sides)
    for row in sounds:
        (data / "esc10" / row["path"]).touch()
    monkeypatch.setattr(sys, "argv", ["corpora", str(data), str(output)])
    corpora.main()

    train, test = (
        {row["speaker"] for row in read_csv(output / "cremad" / f"{split}.csv")}
        for split in ("train", "test")
    )
    assert test == {"cremad-0", "cremad-8"}
    assert len(train - test) == len(train) == 8
    assert sorted(path.name for path in (output / "sounds").iterdir()) == ["1-dog.wav", "2-dog.wav"]
    paths = [Path(row["path"]) for row in read_csv(output / "emodb" / "train.csv")]
    assert paths == [(data / "emodb" / row["path"]).resolve() for row in speech]
    assert {row["speaker"] for row in read_csv(output / "resd" / "train.csv")} == {"resd"}
    windows = read_csv(output / "harper" / "train.csv")
    assert {row["speaker"] for row in windows} == {"harper-train1", "harper-train2"}
    for row in windows:  # the speech that the VAD finds, whatever the published times
        start, end = (int(8000 * float(row[key])) for key in ("start", "end"))
        channel = call[int(row["channel"]) - 1]
        assert channel[start:end].std() > channel.std()
