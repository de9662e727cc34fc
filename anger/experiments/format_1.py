"""Recognition of the checkpoints and results that the release with format 1 left behind."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anger.data.digests import compute_digest, compute_file_digest
from anger.experiments.config import ExperimentConfig
from anger.experiments.output_files import OutputFiles
from anger.experiments.run_directory import RunDirectory
from anger.models.serialization import locate_model
from anger.training.dataset import FeatureDataset

_FINGERPRINT_KEYS = (
    *("name", "ar", "gmm", "gradient", "frontend", "detector", "folds", "calibration_folds"),
    *("false_alarms", "corpus_weights", "copy_weight", "speaker_adaptation", "shuffle_labels"),
    "seed",
)
# Format 1 had fixed values for these.
_FRAME_SETTINGS = {"window_seconds": 0.025, "hop_seconds": 0.01, "cepstra": 12}
_IMPLICIT_SETTINGS = {
    "mfcc": _FRAME_SETTINGS,
    "lp_mfcc": _FRAME_SETTINGS,
    "rasta_mfcc": _FRAME_SETTINGS | {"window_seconds": 0.0256},
}
_GRADIENT_DEFAULTS = {"steps": 60, "rate": 0.02, "temperature": 1}
_DEFAULT_BATCH_FRAMES = 262144
_MAX_WRITE_SECONDS = 60  # between the first and the last output of a run


def compute_format_1_fingerprints(
    values: Mapping[str, Any], datasets: Mapping[str, FeatureDataset]
) -> list[str]:
    """Return the fingerprints that format 1 gave this run, with its and the default batch size.

    Args:
        values: The resolved config.
        datasets: The test datasets by condition name, and the training dataset under "".
    """
    if values["task"] != "binary" or values["fold_seed"] not in (None, values["seed"]):
        return []
    settings = _remove_new_keys({key: values[key] for key in _FINGERPRINT_KEYS})
    settings["gradient"] = _get_format_1_gradient(values["gradient"])
    del settings["detector"]["vad"]
    store = next(iter(datasets.values())).store
    data = (
        {name: [variant.key for variant in dataset.variants] for name, dataset in datasets.items()},
        values["model"] and compute_file_digest(locate_model(str(values["model"]))),
        store.digests,
        [
            (u.name, u.emotion, u.angry, u.speaker, u.dialog, u.turn, u.split, u.corpus)
            for u in store.utterances
        ],
    )
    batch_sizes = dict.fromkeys([values["batch_frames"], _DEFAULT_BATCH_FRAMES])
    return [compute_digest(settings | {"batch_frames": size}, *data) for size in batch_sizes]


def find_format_1_checkpoint(root: Path, command: str, fingerprints: list[str]) -> Path | None:
    """Return the checkpoint of a single run or a sweep job with one of `fingerprints`."""
    candidates = (
        directory / command / f"{fingerprint}.ckpt"
        for fingerprint in fingerprints
        for directory in (root, root / "jobs" / fingerprint[:12])
    )
    return next((path for path in candidates if path.exists()), None)


def select_format_1_training(config: ExperimentConfig) -> ExperimentConfig:
    """Return `config` with the EM schedule and the gradient training that format 1 had."""
    gradient = _get_format_1_gradient(config.gradient.model_dump())
    gradient |= {"weight_decay": 0, "frame_stride": 1, "validation_interval": 0}
    update = {"gradient": config.gradient.model_copy(update=gradient)}
    config = config.model_copy(update=update, deep=True)
    for branch in config.detector.branches.values():
        if branch.backend.get("kind") == "gmm":
            branch.backend.update(schedule="plain", tolerance=None)
    return config


def adopt_format_1_results(directory: RunDirectory, fingerprints: list[str]) -> None:
    """Take ownership of the outputs if a format-1 record has the digest of the main result."""
    result_path, outputs = directory.result_path, directory.outputs
    if outputs.record_path.exists() or not result_path.is_file():
        return
    digest = hashlib.sha256(result_path.read_bytes()).hexdigest()
    for record in directory.log_directory.glob(f"{'[0-9a-f]' * 32}.json"):
        if json.dumps(digest).encode() in record.read_bytes():
            # The main result was written last, so a newer file has been edited since.
            deadline = result_path.stat().st_mtime + _MAX_WRITE_SECONDS
            existing = outputs.list_existing()
            names = [n for n in existing if (directory.path / n).lstat().st_mtime <= deadline]
            fingerprint = directory.fingerprint if record.stem in fingerprints else None
            outputs.adopt_files(names, {"fingerprint": fingerprint})


def adopt_format_1_sweep(outputs: OutputFiles) -> None:
    """Take ownership of the outputs if `results.csv` has the header that format 1 wrote."""
    table = outputs.directory / "results.csv"
    if table.is_file() and not outputs.record_path.exists():
        header = table.read_bytes().partition(b"\n")[0]
        if header.endswith(b",auc,cllr,eer_low,eer_high,folder"):
            outputs.adopt_files(["results.csv", "eer_heatmap.png"], {})


def _get_format_1_gradient(gradient: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of `gradient` that format 1 had, with its defaults in place of null."""
    keys = ("gmms", "utterances", *_GRADIENT_DEFAULTS)
    return _GRADIENT_DEFAULTS | {key: gradient[key] for key in keys if gradient[key] is not None}


def _remove_new_keys(values: Any) -> Any:
    """Drop `schedule` and `tolerance` from every GMM's settings, and `_IMPLICIT_SETTINGS`."""
    if not isinstance(values, dict):
        return values
    implicit = _IMPLICIT_SETTINGS.get(str(values.get("kind")), {})
    new_keys = [key for key, value in implicit.items() if values.get(key) == value]
    new_keys += ["schedule", "tolerance"] if values.get("kind") == "gmm" else []
    return {key: _remove_new_keys(value) for key, value in values.items() if key not in new_keys}
