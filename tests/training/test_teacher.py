from unittest import mock

import numpy as np
import pytest
import torch

import anger
from anger.models.backends.distilled import Distilled
from anger.models.backends.logistic import Logistic
from anger.training.teacher import Teacher
from tests.helpers import create_demo_rows, read_csv, read_metrics, run_cli_in_process
from tests.processes import use_thread_count

# A teacher at another sample rate that needs no download.
TEACHER = ["~teacher.frontend.model", "~teacher.frontend.layers", "teacher.frontend.kind=mfcc"]
SETTINGS = ["experiment=distilled", "augment=none", "detector.branches.summary.backend.steps=60"]


def fit_student(vectors, targets):
    student = Distilled(vectors.shape[1], units=32, steps=1500, noise=0.1)
    counts = torch.ones(len(vectors), dtype=torch.long)
    student.fit(vectors, counts, counts > 1, counts.double(), None, teacher_outputs=targets)
    return student


def test_student_learns_nonlinear_scores_whatever_the_thread_count():
    inputs = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
    vectors = inputs * torch.tensor([0.01, 1, 50, 1]) + 3  # the stored layer undoes the scales
    targets = torch.stack([2 * inputs[:, 0].abs() - inputs[:, 2], inputs[:, 1]], dim=1)
    students = []
    for thread_count in (1, 2):
        with use_thread_count(thread_count):
            students.append(fit_student(vectors[:500], targets[:500]))
    scores = [student(vectors[500:], torch.ones(100, dtype=torch.long)) for student in students]
    assert torch.equal(*scores)
    # The best linear score leaves a mean error of 1.
    assert (scores[0] - targets[500:, 0]).abs().mean() < 0.4


def test_teacher_is_fitted_without_held_out_speakers(tmp_path):
    with (
        mock.patch.object(
            Teacher, "compute_outputs", autospec=True, side_effect=Teacher.compute_outputs
        ) as outputs,
        mock.patch.object(Logistic, "fit", autospec=True, side_effect=Logistic.fit) as fits,
    ):
        run_cli_in_process("evaluate", *SETTINGS, *TEACHER, "folds=2", f"output_dir={tmp_path}")
    speakers = np.array([row["speaker"] for row in create_demo_rows()])
    row_sets = [call.args[1] for call in outputs.call_args_list]
    assert [len(call.args[2]) for call in fits.call_args_list] == list(map(len, row_sets))
    for fold, rows in zip(read_test_speakers(tmp_path), (row_sets[:4], row_sets[4:]), strict=True):
        assert len(rows) == 4 and not fold & set(speakers[np.concatenate(rows)])
    assert read_metrics(tmp_path)["mean_eer"] < 0.3


def test_student_copy_has_the_teacher_outputs_of_its_original(tmp_path):
    overrides = ["+teacher.student_copy={noise:0,crop:0}", "augment.copies=1", "copy_weight=0.5"]
    with (
        mock.patch.object(
            Teacher, "compute_outputs", autospec=True, side_effect=Teacher.compute_outputs
        ) as outputs,
        mock.patch.object(Distilled, "fit", autospec=True, side_effect=Distilled.fit) as fits,
    ):
        run_cli_in_process("train", *SETTINGS, *TEACHER, *overrides, f"output_dir={tmp_path}")
    (teacher, rows, *_), (_, frames, *_, targets) = outputs.call_args.args, fits.call_args.args
    assert len(teacher.dataset.variants) == 2
    variants, utterances = np.divmod(rows, len(create_demo_rows()))
    positions = {pair: index for index, pair in enumerate(zip(variants, utterances, strict=True))}
    for variant in (1, 2):
        copies = np.flatnonzero(variants == variant)
        originals = [positions[0, utterance] for utterance in utterances[copies]]
        assert len(copies) > 10 and not torch.equal(frames[copies], frames[originals])
        assert torch.equal(targets[copies], targets[originals]) == (variant == 2)


def read_test_speakers(directory):
    rows = read_csv(directory / "scores.csv")
    folds = sorted({row["fold"] for row in rows})
    return [{row["speaker"] for row in rows if row["fold"] == fold} for fold in folds]


def test_trained_student_detects_without_teacher(tmp_path):
    run_cli_in_process("train", *SETTINGS, *TEACHER, f"output_dir={tmp_path}")
    detector, rows = anger.load(tmp_path), create_demo_rows()[:24]
    assert detector.model.names == ["summary"]
    scores = np.array([detector.detect(row["path"]).score for row in rows])
    is_angry = np.array([row["emotion"] == "anger" for row in rows])
    assert scores[is_angry].mean() > scores[~is_angry].mean() + 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teacher=null"], "need each other"),
        (["~teacher.backend.penalty", "teacher.backend.kind=gmm", *TEACHER], "linear back end"),
        (["+teacher.student_copy.copies=2"], "unknown key teacher.student_copy.copies"),
        (["+teacher.student_copy.noise=2"], "teacher.student_copy.noise must be"),
        (["task=multiclass"], "only task=binary"),
        (["detector.branches.summary.backend.units=100000"], "backend.units"),
    ],
)
def test_invalid_distillation_is_rejected(overrides, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run_cli_in_process("train", *SETTINGS, *overrides, f"output_dir={tmp_path}")
