from unittest import mock

import numpy as np
import pytest
import torch

from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.evaluation.metrics import compute_cllr
from anger.models.gmm.batch import GMMBatch
from anger.models.serialization import load_model
from anger.training.stages.scoring import CalibrationStage
from tests.helpers import create_demo_rows, run_fast, write_manifest


@pytest.mark.parametrize(
    ("overrides", "expected_modules"),
    [
        (["ar.learnable=true"], {"filter", "backend"}),
        (["ar.learnable=true", "gradient.gmms=false"], {"filter"}),
        (["gradient.gmms=true"], {"backend"}),
    ],
)
def test_gradient_training_updates_the_selected_modules(overrides, expected_modules, tmp_path):
    corpus, costs, states = create_demo_corpus(), [], []
    settings = ["gradient.steps=10", "gradient.temperature=1"]  # so that the loss is the Cllr
    for name, extra in (("before", []), ("after", [*overrides, *settings])):
        branch = load_model(
            run_fast("train", tmp_path / name, *extra) / "model.safetensors"
        ).branches[0]
        clips = [torch.from_numpy(read_utterance(utterance)[0])[None] for utterance in corpus]
        scores = branch([branch.frontend(clip)[0] for clip in clips]).numpy()
        costs.append(compute_cllr(scores, np.array([utterance.angry for utterance in corpus])))
        states.append(branch.state_dict())
    before, after = states
    changed = {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert changed == expected_modules
    assert costs[1] < costs[0]


@pytest.mark.parametrize(
    ("experiment", "gmm_count"),
    [("pohjalainen2013", 3 * 3 * 2), ("neiberg2008_gmm", 3 * 3 * 2)],  # classes, or branches
)
def test_folds_classes_and_branches_train_in_one_batch(experiment, gmm_count, tmp_path):
    with mock.patch.object(GMMBatch, "update", autospec=True, side_effect=GMMBatch.update) as spy:
        run_fast("evaluate", tmp_path, f"experiment={experiment}", "folds=3")
    assert [len(call.args[0].gmms) for call in spy.call_args_list] == [gmm_count] * 3


def test_sample_weights_follow_corpus_weights_and_copy_weight(tmp_path):
    rows = create_demo_rows()[::5]
    for name, part in (("a", rows[:10]), ("b", rows[10:])):
        write_manifest(tmp_path / f"{name}.csv", part)
    data = ["data=manifest", f"data.path=[{tmp_path}/a.csv,{tmp_path}/b.csv]"]
    weights = ["corpus_weights=[3,1]", "augment=calls", "augment.copies=1", "copy_weight=0.25"]
    with mock.patch.object(
        CalibrationStage, "update_models", autospec=True, return_value={}
    ) as spy:
        run_fast("train", tmp_path, *data, *weights)
    dataset = spy.call_args.args[0].dataset
    sample_weights = dataset.compute_sample_weights(np.arange(2 * len(rows))).reshape(2, -1)
    assert sample_weights.ravel()[dataset.labels].sum() == pytest.approx(0.5)
    assert sample_weights[:, :10].sum() == pytest.approx(0.75)
    np.testing.assert_allclose(sample_weights[1], 0.25 * sample_weights[0])
