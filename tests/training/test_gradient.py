"""The gradient stage: validation, early stopping, weight decay and Lightning's optimizer."""

from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from anger.models.detector import Branch
from anger.models.serialization import load_model
from anger.training.stages.gradient import GradientDescentStage, _choose_stride, _copy_for_stride
from tests.helpers import FAST_OVERRIDES, read_csv, run_cli_in_process
from tests.plugin_fixtures import NETWORK, SMALL_CORPUS

pytestmark = pytest.mark.usefixtures("plugin_directory")


class OptimizerRecorder(Callback):
    steps = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.steps.append((trainer.global_step, type(optimizer), optimizer.param_groups[0]["lr"]))


def train_branch(directory, *overrides):
    run_cli_in_process("train", *SMALL_CORPUS, "logger=csv", *overrides, f"output_dir={directory}")
    return load_model(f"{directory}/model.safetensors").branches[0]


def read_curve(directory, name):
    (path,) = directory.rglob("metrics.csv")
    column = f"{name}/cepstra"
    return {int(row["step"]): float(row[column]) for row in read_csv(path) if row[column]}


def test_overfitting_network_stops_early_and_keeps_its_best_step(plugin_directory):
    stages, classifiers = [], []
    update_models = GradientDescentStage.update_models

    def record_and_update(stage, statistics, iteration):
        tensors = stage.layouts[0].compute_tensors(stage.offsets[0, :-1], stage.buffer_offsets[0])
        classifiers.append(tensors["backend.classify.1.weight"])
        stages.append(stage)
        return update_models(stage, statistics, iteration)

    settings = ["gradient.validation_interval=2", "gradient.early_stopping_steps=8"]
    with mock.patch.object(GradientDescentStage, "update_models", record_and_update):
        branch = train_branch(
            "out", *NETWORK, *settings, "gradient.rate=0.1", "shuffle_labels=true"
        )
    curve = read_curve(plugin_directory, "validation loss")
    best_step = min(curve, key=curve.get)
    assert list(curve) == list(range(0, best_step + 9, 2))
    assert list(read_curve(plugin_directory, "best step").values()) == [best_step]
    assert torch.equal(branch.backend.classify[1].weight, classifiers[best_step])

    stage = stages[0]
    speakers, batches = stage.dataset.speaker_groups, stage.list_batches(0)
    validation_batches = [batch for batch in batches if batch.seed is None]
    assert sum(batch.weights.sum() for batch in validation_batches) == pytest.approx(1)
    for batch in validation_batches:
        train_indices = stage.models[batch.model_index].model.train_indices
        assert not np.isin(speakers[batch.rows], speakers[train_indices]).any()


def test_lightning_steps_the_optimizer_and_buffers_are_updated():
    OptimizerRecorder.steps.clear()
    callback = f"+callbacks.recorder._target_={__name__}.OptimizerRecorder"
    settings = ["gradient.steps=2", "gradient.rate=0.5", "gradient.validation_interval=0"]
    normalisation = train_branch("out", *NETWORK, *settings, callback).backend.embed[0]
    assert OptimizerRecorder.steps == [(0, torch.optim.AdamW, 0.5), (1, torch.optim.AdamW, 0.25)]
    assert normalisation.num_batches_tracked == 2
    assert normalisation.running_mean.all()


def test_paused_network_resumes_to_the_same_model(plugin_directory):
    settings = [*NETWORK, "gradient.steps=6", "gradient.validation_interval=2", "gradient.rate=0.1"]
    whole = train_branch("whole", *settings)
    with pytest.raises(SystemExit, match="stage gradient_descent, iteration 4"):
        train_branch("resumed", *settings, "trainer.max_epochs=4")
    resumed = train_branch("resumed", *settings)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_weight_decay_pulls_the_taps_towards_least_squares():
    settings = [*FAST_OVERRIDES, "ar.learnable=true", "gradient.steps=8", "gradient.utterances=8"]
    settings += ["gradient.validation_interval=0", "gradient.rate=0.02"]
    free, pulled = (
        train_branch(decay, *settings, f"gradient.weight_decay={decay}").filter for decay in (0, 50)
    )
    distances = [(ar.taps - ar.least_squares_taps).norm() for ar in (free, pulled)]
    assert 0 < distances[1] < distances[0] / 2


@pytest.mark.parametrize(
    ("r", "s", "expected"), [(8, 4, 4), (3, 6, 3), (2, 8, 4), (4, 5, 1), (0, 1, 4)]
)
def test_strided_filter_gives_the_same_frames(r, s, expected):
    branch = Branch(8000, {"kind": "mfcc"}, {"kind": "gmm"}, {"r": r, "s": s})
    generator = torch.Generator().manual_seed(0)
    branch.filter.taps.normal_(generator=generator)
    frames, stride = torch.randn(101, 39, generator=generator), _choose_stride(branch.filter, 4)
    assert stride == expected
    strided = _copy_for_stride(branch, stride).filter.filter_packed([frames[::stride]])
    torch.testing.assert_close(strided, branch.filter.filter_packed([frames])[::stride])
