"""Whole commands on a GPU."""

import numpy as np
import pytest
import torch

from anger.models.serialization import load_model
from tests.helpers import read_scores, run_fast

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize(
    ("settings", "kernel"),
    [
        ("experiment=pohjalainen2013", "torch"),
        ("experiment=pohjalainen2013", "triton"),
        ("experiment=neiberg2008_gmm", "torch"),
        ("experiment=neiberg2008_gmm", "triton"),
        ("ar.learnable=true gradient.steps=3", "auto"),
        ("memory_gb=0 batch_frames=5000", "auto"),
        ("frontend=prosody backend=logistic speaker_adaptation=true", "auto"),
        ("frontend=prosody backend=lda +backend.feature_set=f0", "auto"),
        ("experiment=compact augment=none", "auto"),
    ],
)
def test_evaluation_matches_the_cpu(settings, kernel, tmp_path, monkeypatch):
    scores = []
    for device in ("cpu", "gpu"):
        monkeypatch.setenv("ANGER_CACHE", str(tmp_path / f"{device}-cache"))
        overrides = [*settings.split(), f"trainer={device}", f"kernel={kernel}", "folds=3"]
        scores.append(read_scores(run_fast("evaluate", tmp_path / device, *overrides)))
    np.testing.assert_allclose(*scores, atol=0.1, rtol=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        "ar.learnable=true gradient.steps=3",
        "experiment=neiberg2008_lda",
        "plugins=[log_mel,attention] frontend=log_mel backend=attention gradient.steps=20",
    ],
)
@pytest.mark.usefixtures("plugin_directory")
def test_same_seed_gives_identical_scores(settings, tmp_path, monkeypatch):
    scores = []
    for name in "ab":
        monkeypatch.setenv("ANGER_CACHE", str(tmp_path / f"{name}-cache"))
        overrides = [*settings.split(), "trainer=gpu", "folds=2"]
        scores.append(read_scores(run_fast("evaluate", tmp_path / name, *overrides)))
    assert np.array_equal(*scores)


def test_paused_training_resumes_and_its_model_scores_on_both_devices(tmp_path):
    whole = run_fast("train", tmp_path / "whole", "trainer=gpu") / "model.safetensors"
    with pytest.raises(SystemExit, match="paused"):
        run_fast("train", tmp_path, "trainer=gpu", "trainer.max_epochs=3")
    resumed = run_fast("train", tmp_path, "trainer=gpu") / "model.safetensors"
    assert resumed.read_bytes() == whole.read_bytes()
    waveforms = torch.randn(2, 16000) / 10
    on_gpu = load_model(whole, "cuda")(waveforms.cuda())
    torch.testing.assert_close(on_gpu.cpu(), load_model(whole)(waveforms), atol=0.05, rtol=1e-3)
