"""The output files of a finished run, and what its loggers receive."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from anger.data.digests import compute_digest
from anger.data.labels import describe_labels
from anger.evaluation.ranking import describe_selection
from anger.evaluation.results import BinaryResults, MulticlassResults, Results
from anger.experiments import provenance
from anger.experiments.builders import Corpus
from anger.experiments.config import ExperimentConfig
from anger.files import encode_text
from anger.models.backends.lda import LDA
from anger.models.serialization import serialise_model
from anger.reporting import plots, tensorboard
from anger.reporting.evaluation_report import render_evaluation_report
from anger.text import format_csv
from anger.training.context import RunContext
from anger.training.trainer import ScheduleRunner


def create_training_outputs(
    config: ExperimentConfig,
    values: Mapping[str, Any],
    corpus: Corpus,
    context: RunContext,
    runner: ScheduleRunner,
) -> dict[str, bytes]:
    """Log the trained detector, and return the content of its file by name."""
    (detector,), digests = context.detectors, context.datasets[0].store.digests
    indices = [index for index, u in enumerate(corpus.utterances) if u.split != "test"]
    detector.provenance = provenance.describe_training(
        config, corpus, [corpus.utterances[i] for i in indices], [digests[i] for i in indices]
    )
    hyperparameters = _flatten_values(values)
    for writer in runner.tensorboard_writers:
        images = plots.plot_filter_responses(detector)
        tensorboard.write_summaries(writer, hyperparameters, [detector], images)
    runner.log_results(hyperparameters, {})
    return {"model.safetensors": serialise_model(detector)}


def create_evaluation_outputs(
    config: ExperimentConfig,
    values: Mapping[str, Any],
    corpus: Corpus,
    context: RunContext,
    runner: ScheduleRunner,
) -> dict[str, bytes]:
    """Log the evaluation, and return the content of each output file by name."""
    results, target = _collect_results(context), corpus.target_name
    metrics = results.compute_metrics() | _describe_feature_selection(context)
    digests = context.datasets[0].store.digests
    overlap, notes = _list_notes(config, context, metrics, target)
    metrics |= {
        "title": f"{config.model or config.name} on {corpus.name}",
        "protocol": _describe_protocol(config, context),
        "target": target,
        "labels": describe_labels(corpus.utterances, target),
        "audio_digest": compute_digest(sorted(digests[i] for f in context.folds for i in f.test)),
        "training_overlap": overlap,
        "notes": notes,
    }
    files, images = {}, plots.plot_filter_responses(context.detectors[0])
    if isinstance(results, BinaryResults):
        scores = {name: table[:, 0] for name, table in results.scores.items()}
        files["det.png"] = plots.plot_det_curves(scores, results.angry, metrics["title"], target)
        images = {"DET": files["det.png"]} | images
    if "selection" in metrics:
        curves = metrics["selection"]["recall_by_count"]
        images["feature selection"] = plots.plot_recall_curves(
            curves, "Recall on the test speakers"
        )

    hyperparameters = _flatten_values(values)
    for writer in runner.tensorboard_writers:
        tensorboard.write_summaries(writer, hyperparameters, context.detectors, images)
        if isinstance(results, BinaryResults):
            tensorboard.write_score_histograms(writer, results)
    scalars = {
        f"{name}/{condition}": condition_metrics[name]
        for condition, condition_metrics in metrics["conditions"].items()
        for name in results.logged_metrics
    }
    mean_key = f"mean_{results.main_metric}"
    runner.log_results(hyperparameters, scalars | {mean_key: metrics[mean_key]})

    texts = {"scores.csv": format_csv(results.iterate_score_rows())}
    if len(results.branches) > 1:
        texts["branch_scores.csv"] = format_csv(results.iterate_score_rows(with_branches=True))
    texts["report.html"] = render_evaluation_report(results, metrics, images, values)
    texts["metrics.json"] = json.dumps(metrics, indent=2)
    return files | {name: encode_text(text) for name, text in texts.items()}


def _collect_results(context: RunContext) -> Results:
    dataset = context.datasets[0]
    fold_indices = np.full(len(dataset.store.utterances), -1)
    for index, fold in enumerate(context.folds):
        fold_indices[fold.test] = index
    tested = np.flatnonzero(fold_indices >= 0).tolist()
    arguments = (
        [dataset.store.utterances[index] for index in tested],
        [context.folds[index].name for index in fold_indices[tested]],
        dataset.speaker_groups[tested],
        context.template.names,
        dict(zip(context.test_datasets, context.scores[:, tested].double().numpy(), strict=True)),
    )
    if class_names := context.template.class_names:
        return MulticlassResults(*arguments, class_names)
    thresholds = np.array([float(detector.threshold) for detector in context.detectors])
    return BinaryResults(*arguments, thresholds[fold_indices[tested]])


def _describe_feature_selection(context: RunContext) -> dict[str, Any]:
    """Describe the first branch with forward selection, in the first test condition."""
    dataset = context.datasets[0]
    for index, branch in enumerate(context.template.branches):
        if isinstance(branch.backend, LDA) and branch.backend.columns is None:
            folds = [
                (
                    detector.branches[index],
                    dataset.get_frames(index, rows),
                    dataset.get_references(index, rows),
                    dataset.labels[rows],
                )
                for detector, fold in zip(context.detectors, context.folds, strict=True)
                if len(rows := dataset.get_rows(fold.test))
            ]
            names = branch.frontend.names or list(map(str, range(branch.backend.dimensions)))
            return {"selection": describe_selection(folds, names)}
    return {}


def _describe_protocol(config: ExperimentConfig, context: RunContext) -> str:
    fold_count = len(context.folds)
    tested = f"{sum(len(fold.test) for fold in context.folds):,} utterances tested"
    if config.model:
        return f"A trained model; {tested}."
    if config.train_corpus:
        return f"Trained on {config.train_corpus} alone, with folds={config.folds}; {tested}."
    scheme = {
        "speaker": f"Leaving one speaker out ({fold_count} folds)",
        "corpus": f"Leaving one corpus out ({fold_count} folds)",
        "holdout": "Two development sets and one evaluation set",
        "given": "The manifest's own split",
    }.get(str(config.folds), f"{fold_count} speaker-disjoint folds")
    return f"{scheme}, trained on the condition {config.channel.train}; {tested}."


def _list_notes(
    config: ExperimentConfig, context: RunContext, metrics: Mapping[str, Any], target: str
) -> tuple[str | None, list[str]]:
    """Return what a trained model shares with the test data, if anything, and the caveats."""
    dataset, detector = context.datasets[0], context.template
    store, overlap, notes = dataset.store, None, list[str]()
    if config.model:
        tested = np.concatenate([fold.test for fold in context.folds])
        utterances, digests = (
            [store.utterances[i] for i in tested],
            [store.digests[i] for i in tested],
        )
        overlap, notes = provenance.find_overlap(detector.provenance, utterances, digests)
        if target != detector.target_name:
            notes.append(f"The model detects {detector.target_name}, but is tested on {target}.")
    elif anonymous_count := sum(not (u.speaker or u.dialog) for u in store.utterances):
        notes.append(
            f"{anonymous_count:,} utterances have neither a speaker nor a dialog, so one speaker "
            "may be in both training and test: the results may be optimistic."
        )
    counts = {name: m["no_speech"] for name, m in metrics["conditions"].items() if m["no_speech"]}
    if counts:
        text = ", ".join(f"{count:,} ({name})" for name, count in counts.items())
        outcome = "count as errors" if detector.class_names else "get the lowest score"
        notes.append(f"Utterances with no speech found, which {outcome}: {text}.")
    if (references := dataset.reference_indices) is not None:
        notes.append(
            f"Speaker adaptation: {len(set(references) - {-1}):,} neutral utterances are "
            f"references and are not scored; {(references < 0).sum():,} utterances have none."
        )
    if config.shuffle_labels:
        notes.append("The labels were shuffled: a result far from chance would reveal a leak.")
    return overlap, notes


def _flatten_values(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _flatten_values(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value if isinstance(value, int | float) else str(value)
    return flat
