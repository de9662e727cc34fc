"""What `anger evaluate` computes and writes."""

import os
from functools import partial
from unittest import mock

import numpy as np
import pytest
import soundfile
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from anger.evaluation.eer import compute_eer
from anger.models.serialization import load_model
from tests.helpers import (
    create_demo_rows,
    read_csv,
    read_metrics,
    read_scores,
    run_cli_in_process,
    run_fast,
    write_manifest,
)

PAPER_EXPERIMENTS = ["pohjalainen2013", "neiberg2008_gmm", "neiberg2008_lda"]
run_evaluation = partial(run_fast, "evaluate")


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    return run_evaluation(tmp_path_factory.mktemp("default"))


def test_scores_and_metrics_are_consistent(default_run):
    rows, scores = read_csv(default_run / "scores.csv"), read_scores(default_run)
    metrics = read_metrics(default_run)["conditions"]["clean"]
    assert list(rows[0]) == ["path", "speaker", "fold", "condition", "label", "score", "angry"]
    assert len(rows) == 144
    assert all(row["fold"] == row["speaker"] for row in rows)
    labels, flagged = (np.array([row[key] == "1" for row in rows]) for key in ("label", "angry"))
    assert 0 < metrics["eer"] == pytest.approx(compute_eer(scores, labels))
    assert metrics["eer"] < 0.3
    assert metrics["false_alarm_rate"] == pytest.approx(flagged[~labels].mean())
    assert list(metrics["by_fold"]) == sorted({row["speaker"] for row in rows})
    assert (default_run / "det.png").read_bytes().startswith(b"\x89PNG")
    assert "synthetic" in (default_run / "report.html").read_text()


def test_tensorboard_log_has_all_summaries(tmp_path):
    run_evaluation(tmp_path, "gmm.schedule=plain", "folds=2")
    events = EventAccumulator(str(tmp_path / "evaluate")).Reload()
    tags = events.Tags()
    curve = events.Scalars("log-likelihood/cepstra/anger/fold 1")
    assert [point.step for point in curve] == [0, 1, 2]
    assert curve[2].value > curve[0].value
    assert {"occupancy/cepstra/other", "scores/clean/anger"} <= set(tags["histograms"])
    assert set(tags["images"]) == {"DET", "modulation response/cepstra"}
    assert "eer/clean" in tags["scalars"]
    assert b"gmm.components" in b"".join(events.PluginTagToContent("hparams").values())


def test_seed_determines_the_scores(default_run, tmp_path):
    expected = read_scores(default_run)
    assert np.array_equal(read_scores(run_evaluation(tmp_path / "same")), expected)
    assert not np.allclose(read_scores(run_evaluation(tmp_path / "other", "seed=1")), expected)


@pytest.mark.parametrize("memory_gb", [0, 0.002, 0.02])
def test_scores_are_independent_of_batch_size_and_memory(default_run, memory_gb, tmp_path):
    run_evaluation(tmp_path, "batch_frames=2000", f"memory_gb={memory_gb}")
    np.testing.assert_allclose(read_scores(tmp_path), read_scores(default_run), atol=5e-3)


@pytest.mark.parametrize("experiment", PAPER_EXPERIMENTS)
def test_test_speaker_does_not_affect_training(experiment, tmp_path):
    """Changing half of a speaker's labels and audio leaves the other half's scores unchanged."""
    rows, override = create_demo_rows(), f"experiment={experiment}"
    indices = [i for i, row in enumerate(rows) if row["speaker"] == rows[0]["speaker"]]
    before = read_scores(
        run_evaluation(tmp_path / "a", override, *write_manifest(tmp_path / "a.csv", rows))
    )
    for index in indices[::2]:
        noise = np.random.default_rng(index).normal(0, 0.1, 16000)
        soundfile.write(tmp_path / f"{index}.wav", noise, 16000)
        rows[index] |= {"path": tmp_path / f"{index}.wav", "emotion": "anger"}
    after = read_scores(
        run_evaluation(tmp_path / "b", override, *write_manifest(tmp_path / "b.csv", rows))
    )
    np.testing.assert_allclose(after[indices[1::2]], before[indices[1::2]], atol=5e-3)
    assert not np.allclose(np.delete(after, indices), np.delete(before, indices), atol=0.05)


@pytest.mark.parametrize("experiment", PAPER_EXPERIMENTS)
def test_shuffled_labels_give_chance_eer(experiment, tmp_path):
    overrides = [f"experiment={experiment}", "folds=3", "data.utterances=48"]
    assert read_metrics(run_evaluation(tmp_path / "true", *overrides))["mean_eer"] < 0.3
    shuffled = run_evaluation(tmp_path / "shuffled", *overrides, "shuffle_labels=true")
    assert 0.38 < read_metrics(shuffled)["mean_eer"] < 0.62


def test_lda_experiment_reports_feature_sets_and_ranking(tmp_path):
    metrics = read_metrics(run_evaluation(tmp_path, "experiment=neiberg2008_lda", "folds=holdout"))
    assert list(metrics["branches"]) == ["selected", "voice", "intensity", "duration", "f0"]
    assert metrics["branches"]["selected"]["clean"]["eer"] == metrics["mean_eer"]
    assert "mean delta F0" in metrics["selection"]["ranking"]
    assert len(read_scores(tmp_path)) == 48


def test_speaker_adaptation_does_not_score_references(tmp_path):
    run_evaluation(tmp_path, "experiment=neiberg2008_lda", "speaker_adaptation=true", "folds=2")
    assert len(read_scores(tmp_path)) == 144 - 6


@pytest.mark.parametrize("backend", ["logistic", "lda"])
def test_pooled_back_end_uses_all_frames_of_a_frame_level_front_end(backend, tmp_path):
    run_evaluation(tmp_path, "frontend=lp_mfcc", f"backend={backend}", "folds=3")
    assert read_metrics(tmp_path)["conditions"]["clean"]["auc"] > 0.75


def test_noise_grid_tests_every_condition(tmp_path):
    for seed, name in enumerate(["volvo", "factory1", "babble"]):
        noise = np.random.default_rng(seed).normal(0, 0.1, 30_000)
        soundfile.write(tmp_path / f"{name}.wav", noise, 16000)
    grid = ["channel=noise_grid", f"channel.noise_dir={tmp_path}", "channel.codec=ulaw", "folds=2"]
    added = "+channel.conditions.mine={noise:babble,snr:5,codec:alaw}"
    conditions = read_metrics(run_evaluation(tmp_path / "out", *grid, added))["conditions"]
    assert " ".join(conditions) == (
        "car30 car0 factory10 factory0 factory-10 babble10 babble0 babble-10 mine"
    )
    assert conditions["car30"]["cllr"] < conditions["babble-10"]["cllr"]
    assert len(read_scores(tmp_path / "out")) == 9 * 144


def test_silent_and_short_clips_are_scored_and_names_are_escaped(tmp_path):
    rows = create_demo_rows()
    for name, samples in (("=<b>silent.wav", np.zeros(8000)), ("tiny.wav", [0.5, -0.5, 0.1])):
        soundfile.write(tmp_path / name, samples, 16000)
        rows.append({"path": name, "speaker": rows[0]["speaker"], "emotion": "anger"})
    data = write_manifest(tmp_path / "m.csv", rows)
    scores = read_scores(run_evaluation(tmp_path, *data, "channel=telephone", "folds=2"))
    assert np.isfinite(scores).all()
    assert scores[-2] < np.delete(scores, -2).min()
    assert read_metrics(tmp_path)["conditions"]["telephone"]["no_speech"] == 1
    assert read_csv(tmp_path / "scores.csv")[-2]["path"] == "'=<b>silent.wav"
    assert "=&lt;b&gt;silent.wav" in (tmp_path / "report.html").read_text()


def test_given_split_tests_the_rows_that_training_excludes(tmp_path):
    rows = create_demo_rows()
    speakers = sorted({row["speaker"] for row in rows})
    splits = dict(zip(speakers, ["train"] * 3 + ["dev"] + ["test"] * 2, strict=True))
    rows = [row | {"split": splits[row["speaker"]]} for row in rows]
    data = write_manifest(tmp_path / "m.csv", rows)
    run_evaluation(tmp_path, *data, "folds=given")
    model = run_fast("train", tmp_path, *data) / "model.safetensors"
    saved = run_evaluation(tmp_path / "saved", *data, "folds=given", f"model={model}")
    assert len(read_scores(saved)) == 48
    assert np.array_equal(read_scores(saved), read_scores(tmp_path))
    assert not read_metrics(saved)["notes"]


def test_model_is_evaluated_against_its_stored_target(tmp_path, capsys):
    data = write_manifest(tmp_path / "m.csv", create_demo_rows())
    model = run_fast("train", tmp_path, *data, "data.positive=[sadness]") / "model.safetensors"
    assert load_model(model).target_labels == ["sadness"]
    for name, overrides in (("manifest", data), ("named", [])):
        metrics = read_metrics(run_evaluation(tmp_path / name, f"model={model}", *overrides))
        assert metrics["target"] == "sadness"
        assert metrics["mean_eer"] < 0.15
        assert sum(metrics["conditions"]["clean"]["confusion"][1]) == 24
    run_evaluation(tmp_path / "anger", f"model={model}", "data.positive=[anger]")
    assert "The model detects sadness, but is tested on angry" in capsys.readouterr().out


def test_augmentation_is_deterministic_and_applies_to_training_only(tmp_path):
    overrides = ["augment=calls", "augment.copies=1", "folds=holdout"]
    scores = read_scores(run_evaluation(tmp_path / "a", *overrides))
    with mock.patch.dict(os.environ, ANGER_CACHE=str(tmp_path / "cold")):
        assert np.array_equal(read_scores(run_evaluation(tmp_path / "b", *overrides)), scores)
    assert not np.allclose(read_scores(run_evaluation(tmp_path / "c", "folds=holdout")), scores)

    test_paths = {row["path"] for row in read_csv(tmp_path / "a" / "scores.csv")}
    rows = [
        row | {"split": "test" if row["path"].name in test_paths else "train"}
        for row in create_demo_rows()
    ]
    data = write_manifest(tmp_path / "m.csv", rows)
    model = run_fast("train", tmp_path, *data, *overrides[:2]) / "model.safetensors"
    unaugmented = run_evaluation(tmp_path / "d", *data, "folds=given", f"model={model}")
    np.testing.assert_allclose(read_scores(unaugmented), scores, atol=1e-4)


def test_corpus_folds_leave_out_each_manifest(tmp_path):
    rows, paths = create_demo_rows(), [tmp_path / name / "x" / "m.csv" for name in "abc"]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        write_manifest(path, rows[48 * index : 48 * (index + 1)])
    overrides = ["data=manifest", f"data.path=[{','.join(map(str, paths))}]", "folds=corpus"]
    rates = []
    for rate in ("0.02", "0.5"):
        run_evaluation(
            tmp_path / rate, *overrides, "calibration_folds=corpus", f"false_alarms={rate}"
        )
        rates.append(read_metrics(tmp_path / rate)["conditions"]["clean"]["false_alarm_rate"])
    assert rates[0] < 0.15 < rates[1]
    folds = [row["fold"] for row in read_csv(tmp_path / "0.5" / "scores.csv")]
    assert folds[::48] == ["a/x/m.csv", "b/x/m.csv", "c/x/m.csv"]


def test_default_experiment_reaches_the_published_eer_on_emodb(real_data, tmp_path):
    data = ["data=emodb", f"data.root={real_data}/emodb"]
    run_cli_in_process("evaluate", *data, f"output_dir={tmp_path}")
    assert len(read_scores(tmp_path)) == 535
    assert read_metrics(tmp_path)["mean_eer"] < 0.095


def test_calibration_holds_with_few_training_speakers(real_data, tmp_path):
    rows = read_csv(real_data / "emodb" / "manifest.csv")[2::3]
    rows = [row | {"path": real_data / "emodb" / row["path"]} for row in rows]
    frontend = "detector.branches.encoder.frontend"
    encoder = [f"{frontend}.model=openai/whisper-tiny", f"{frontend}.layers=[2,4]"]
    data = write_manifest(tmp_path / "m.csv", rows)
    run_evaluation(tmp_path, "experiment=accurate", *encoder, "augment=none", "folds=2", *data)
    metrics = read_metrics(tmp_path)["conditions"]["clean"]
    assert metrics["eer"] < 0.12
    assert all(fold["cllr"] < 0.6 for fold in metrics["by_fold"].values())
