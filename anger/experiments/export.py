"""Export of a corpus's features, in formats that numpy and spreadsheets read."""

import json
import mmap
import tempfile
import time
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

import numpy as np
import torch

from anger.data import cache
from anger.data.digests import compute_digest
from anger.data.extraction import fill_shards
from anger.data.store import FeatureStore
from anger.data.utterance import Utterance
from anger.data.variants import AudioVariant
from anger.errors import AngerError
from anger.experiments import builders
from anger.experiments.config import BranchConfig, ExperimentConfig
from anger.experiments.output_files import OutputFiles
from anger.experiments.run_directory import acquire_lock
from anger.files import encode_text
from anger.models.detector import Detector
from anger.models.serialization import load_model
from anger.text import format_csv

OUTPUT_NAMES = ("features.npz", "index.csv", "settings.json")
_ARRAY_COLUMNS = ("key", "condition", "branch", "frames")


def export_features(config: ExperimentConfig) -> int:
    """Write `OUTPUT_NAMES` to `config.output_dir`, and return the number of utterances."""
    model = load_model(config.model) if config.model else None
    corpus = builders.load_corpus(config, model, {})
    variants = builders.build_test_variants(config)
    detector = model or builders.build_detector(
        _replace_back_ends(config), corpus, list(variants.values())
    )
    store = builders.create_store(corpus, detector)
    store.set_device(_select_device(config.trainer.accelerator))
    settings = _describe_features(detector)
    keys = {name: variant.key for name, variant in variants.items()}
    fingerprint = compute_digest(settings, keys, store.digests)

    directory = Path(config.output_dir).expanduser()
    outputs = OutputFiles(directory, OUTPUT_NAMES, directory / "extract" / "anger-run.json")
    with acquire_lock(outputs.record_path.parent, wait=False):
        outputs.check_writable(corpus.manifests)
        is_same_export = outputs.read_metadata().get("fingerprint") == fingerprint
        if outputs.list_existing() and not (config.overwrite or is_same_export):
            raise AngerError(
                f"the export in {directory} comes from other settings or data: "
                "choose another output_dir, or give overwrite=true"
            )
        # One second early, because file timestamps are coarser than the clock.
        size_limit, start_time = cache.get_size_limit(), time.time() - 1
        fill_shards(store, store.shards, list(variants.values()), show_progress=True)
        # The archive may be larger than memory.
        with tempfile.TemporaryFile(dir=directory) as file:
            rows = _write_archive(file, store, detector.names, variants)
            file.flush()
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as archive:
                texts = format_csv(rows), json.dumps(settings, indent=2)
                contents: Any = dict(
                    zip(OUTPUT_NAMES, [archive, *map(encode_text, texts)], strict=True)
                )
                outputs.write_files(contents, {"fingerprint": fingerprint})
        cache.evict_entries(size_limit, used_before=start_time)
    return len(corpus.utterances)


def _replace_back_ends(config: ExperimentConfig) -> ExperimentConfig:
    """Give every branch a back end that takes any number of features. It is never run."""
    branches = {
        name: BranchConfig(frontend=branch.frontend, backend={"kind": "logistic"})
        for name, branch in config.detector.branches.items()
    }
    detector = config.detector.model_copy(update={"branches": branches})
    return config.model_copy(update={"detector": detector})


def _select_device(accelerator: str) -> torch.device:
    if accelerator not in ("auto", "cpu") and not torch.cuda.is_available():
        raise AngerError(f"trainer.accelerator={accelerator} is not available; use trainer=cpu")
    return torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")


def _describe_features(detector: Detector) -> dict[str, Any]:
    configs = detector.get_pinned_config()["branches"]
    branches = {
        name: {
            "frontend": config["frontend"],
            "features": branch.frontend.features,
            "names": list(branch.frontend.names),
        }
        for (name, config), branch in zip(configs.items(), detector.branches, strict=True)
    }
    preprocessing = {key: detector.config[key] for key in ("sample_rate", "speech_only", "vad")}
    return preprocessing | {"branches": branches}


def _write_archive(
    file: IO[bytes], store: FeatureStore, branches: list[str], variants: Mapping[str, AudioVariant]
) -> list[list[Any]]:
    """Write an `.npz` with one array per condition, branch and utterance. Returns the index."""
    descriptions = [_describe_utterance(utterance) for utterance in store.utterances]
    columns = list(dict.fromkeys(name for description in descriptions for name in description))
    rows: list[list[Any]] = [[*_ARRAY_COLUMNS, *columns]]
    with ZipFile(file, "w") as archive:
        for condition, (index, branch) in product(variants, enumerate(branches)):
            features = store.get_frames(index, variants[condition])
            for description, frames in zip(descriptions, features, strict=True):
                key = f"arr_{len(rows) - 1}"  # as `numpy.savez` names its arrays
                with archive.open(ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                    np.save(member, frames.numpy())
                rows.append([key, condition, branch, len(frames), *map(description.get, columns)])
    return rows


def _describe_utterance(utterance: Utterance) -> dict[str, Any]:
    """Return the columns of the index that have a value."""
    fields = ("speaker", "emotion", "start", "end", "channel", "dialog", "turn", "split", "corpus")
    values = {name: getattr(utterance, name) for name in fields}
    for name, value in utterance.attributes:
        values[f"manifest_{name}" if name in _ARRAY_COLUMNS else name] = value
    return {"path": utterance.name} | {k: v for k, v in values.items() if v not in (None, "")}
