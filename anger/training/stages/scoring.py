"""The stages that score utterances: for calibration, and for the test."""

from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anger.errors import AngerError
from anger.models.calibration import compute_threshold
from anger.models.detector import NO_SPEECH_SCORE, Branch, Detector
from anger.training.context import FoldModel, RunContext, Task
from anger.training.dataset import FeatureDataset
from anger.training.stages.base import BatchStatistics, Stage

type _Description = tuple[int, int, int, np.ndarray]  # request, branch, first output row, rows
type _Batch = tuple[tuple[slice, EllipsisType, int], Branch, list[Tensor], list[Tensor] | None]


class _Request(NamedTuple):
    detector: Detector
    dataset: FeatureDataset
    rows: np.ndarray


class _ScoringStage(Stage):
    """The accumulator holds the raw scores `(rows, ..., branches)` of all requests in order."""

    requests: list[_Request]

    def list_batches(self, iteration: int) -> list[_Description]:
        batches = []
        for branch in range(len(self.context.template.branches)):
            start = 0
            for index, request in enumerate(self.requests):
                for rows in request.dataset.split_rows(branch, request.rows):
                    batches.append((index, branch, start, rows))
                    start += len(rows)
        return batches

    def load_batch(self, description: _Description) -> _Batch:
        index, branch, start, rows = description
        detector, dataset, _ = self.requests[index]
        return (
            (slice(start, start + len(rows)), ..., branch),
            detector.branches[branch],
            dataset.get_frames(branch, rows),
            dataset.get_references(branch, rows),
        )

    def create_accumulator(self) -> Tensor:
        row_count = sum(len(request.rows) for request in self.requests)
        template = self.context.template
        return template.biases.new_zeros(row_count, *template.class_axis, len(template.branches))

    def compute_batch_statistics(self, batch: _Batch, iteration: int) -> BatchStatistics:
        index, branch, utterances, references = batch
        return index, branch(utterances, references)

    def _split_scores(self, statistics: Tensor) -> list[Tensor]:
        if not statistics.isfinite().all():
            raise AngerError("some scores are NaN or infinite; check the features and the settings")
        return list(statistics.split([len(request.rows) for request in self.requests]))


class CalibrationStage(_ScoringStage):
    """Calibrates each fold's detector on its models' scores of speakers not trained on."""

    def __init__(self, context: RunContext, tasks: Sequence[Task], world_size: int) -> None:
        super().__init__(context, tasks, world_size)
        self.updated_modules = [context.detectors[task.fold] for task in tasks]
        self.requests = [
            _Request(model.detector, self.dataset, self.dataset.get_rows(model.calibration_indices))
            for task in tasks
            for model in context.fold_models[task.fold]
        ]

    def update_models(self, statistics: Tensor, iteration: int) -> dict[str, Tensor]:
        scores, start = self._split_scores(statistics), 0
        for task in self.tasks:
            end = start + len(self.context.fold_models[task.fold])
            rows = np.concatenate([request.rows for request in self.requests[start:end]])
            self._calibrate_detector(
                self.context.fold_models[task.fold], torch.cat(scores[start:end]), rows
            )
            start = end
        return {}

    def _calibrate_detector(
        self, models: Sequence[FoldModel], raw_scores: Tensor, rows: np.ndarray
    ) -> None:
        detector = models[0].detector
        labels, weights = self.dataset.labels[rows], self.dataset.compute_sample_weights(rows)
        detector.fit_calibration(raw_scores.double().cpu().numpy(), labels, weights)
        if detector.class_names:
            # Overfitting lowers a class's held-out scores in inverse proportion to its data, so
            # the final model needs less correction than the smaller ones that were scored.
            sizes = [len(m.train_indices) for m in models if len(m.calibration_indices)]
            detector.biases *= float(np.mean(sizes)) / len(models[0].train_indices)
        calibrated = detector.apply_calibration(raw_scores)[..., 0]
        scores = detector.get_target_scores(calibrated).cpu().numpy()
        # Augmented copies are noisier than real speech, so they do not set the threshold.
        is_target, corpora = self.dataset.is_target[rows], self.dataset.corpus_indices[rows]
        mask = ~is_target & self.dataset.is_original[rows]
        if (false_alarms := self.context.config.false_alarms) is not None:
            detector.threshold.fill_(compute_threshold(false_alarms, scores[mask], weights[mask]))
        # A corpus without the target scores far below the threshold, and barely affects it.
        if (mask := mask & np.isin(corpora, corpora[is_target])).any():
            detector.baseline.fill_(compute_threshold(0.5, scores[mask], weights[mask]))


class EvaluationStage(_ScoringStage):
    """Scores each fold's test utterances in every condition, into `RunContext.scores`."""

    def __init__(self, context: RunContext, tasks: Sequence[Task], world_size: int) -> None:
        super().__init__(context, tasks, world_size)
        self.requests = [
            _Request(context.detectors[fold], dataset, dataset.get_rows(context.folds[fold].test))
            for _, fold, _ in tasks
            for dataset in context.test_datasets.values()
        ]

    def update_models(self, statistics: Tensor, iteration: int) -> dict[str, Tensor]:
        scores = self.context.scores
        for task in self.tasks:
            scores[:, self.context.folds[task.fold].test] = NO_SPEECH_SCORE
        for index, raw_scores in enumerate(self._split_scores(statistics)):
            detector, _, rows = self.requests[index]
            scores[index % len(scores), rows] = detector.apply_calibration(raw_scores).cpu()
        return {}
