"""The scores of an evaluation, and the CSV rows and metrics derived from them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from anger.data.labels import canonicalise_text
from anger.data.rows import clear_missing_value
from anger.data.utterance import Utterance
from anger.evaluation.metrics import compute_metrics, compute_rates_by_label
from anger.evaluation.recall import NO_PREDICTION, compute_class_metrics
from anger.models.detector import NO_SPEECH_SCORE

# A column with more distinct values, such as a transcript, is kept but not reported on.
MAX_COLUMN_VALUES = 30
_SCORE_DECIMALS = 7
# `anger compare` recognises a task and its speaker groups by these columns.
_RESERVED_COLUMNS = {"angry", "prediction", "speaker_group", "start", "end", "channel"}

type _Columns = dict[str, Sequence[Any]]


@dataclass
class Results(ABC):
    """The scores of all test utterances, pooled over folds.

    Attributes:
        utterances: The test utterances.
        folds: The name of each utterance's fold.
        groups: The speaker groups that the bootstrap resamples, shape (utterances,).
        branches: The names of the detector's branches.
        scores: For each condition, shape (utterances, ..., 1 + branches): the detector's score,
            then each branch's calibrated score.
    """

    main_metric: ClassVar[str]
    logged_metrics: ClassVar[Sequence[str]]

    utterances: list[Utterance]
    folds: list[str]
    groups: np.ndarray
    branches: list[str]
    scores: dict[str, np.ndarray]

    @cached_property
    def angry(self) -> np.ndarray:
        """Whether each utterance is of the target class, shape (utterances,)."""
        return np.array([u.angry for u in self.utterances])

    def get_speech_mask(self, condition: str) -> np.ndarray:
        """Return whether speech was found in each utterance, shape (utterances,)."""
        return self.scores[condition].reshape(len(self.utterances), -1)[:, 0] != NO_SPEECH_SCORE

    def iterate_score_rows(self, with_branches: bool = False) -> Iterator[Sequence[Any]]:
        """Yield the header and rows of `scores.csv`, or else of `branch_scores.csv`.

        `start`, `end` and `channel` are present if any utterance has one of them, and
        `speaker_group` if any lacks a speaker. The manifest's other columns come last.
        """
        utterances = self.utterances
        optional: _Columns = {}
        if any((u.start, u.end, u.channel) != (None,) * 3 for u in utterances):
            optional = {k: [getattr(u, k) for u in utterances] for k in ("start", "end", "channel")}
        if not all(u.speaker for u in utterances):
            optional["speaker_group"] = self.groups.tolist()
        for index, condition in enumerate(self.scores):
            columns: _Columns = {
                "path": [u.name for u in utterances],
                "speaker": [u.speaker for u in utterances],
                "fold": self.folds,
                "condition": [condition] * len(utterances),
                **self._get_score_columns(condition),
                **optional,
            }
            header, values = list(columns), list(columns.values())
            for column, branch in enumerate(self.branches if with_branches else (), start=1):
                branch_columns = self._get_branch_columns(condition, column, branch)
                header, values = [*header, *branch_columns], [*values, *branch_columns.values()]
            for name, cells in self._attributes.items():
                while name in header or name in _RESERVED_COLUMNS:
                    name = f"manifest_{name}"
                header, values = [*header, name], [*values, cells]
            if not index:
                yield header
            yield from zip(*values, strict=True)

    def compute_metrics(self) -> dict[str, Any]:
        """Return `conditions`, their mean and, for several branches, `branches` of metrics.json."""
        conditions = {name: self._compute_condition_metrics(name) for name in self.scores}
        mean = float(np.mean([values[self.main_metric] for values in conditions.values()]))
        metrics = {"conditions": conditions, f"mean_{self.main_metric}": mean}
        if len(self.branches) > 1:
            metrics["branches"] = {
                branch: {
                    name: self._compute_metrics(name, slice(None), self.groups, column)
                    for name in self.scores
                }
                for column, branch in enumerate(self.branches, start=1)
            }
        return metrics

    def compute_subset_metrics(self, condition: str, mask: np.ndarray) -> dict[str, Any]:
        """Return the metrics in `condition`, without an interval, of the utterances in `mask`."""
        return self._compute_metrics(condition, mask, None, 0)

    @abstractmethod
    def _compute_metrics(
        self, condition: str, rows: np.ndarray | slice, groups: np.ndarray | None, column: int
    ) -> dict[str, Any]:
        """Return the metrics of `rows`, for the detector if `column` is 0 and else for a branch."""

    @abstractmethod
    def _get_score_columns(self, condition: str) -> _Columns:
        """Return the columns of `scores.csv` from `label` to the decision."""

    @abstractmethod
    def _get_branch_columns(self, condition: str, column: int, branch: str) -> _Columns:
        """Return the columns of one branch in `branch_scores.csv`."""

    @cached_property
    def _attributes(self) -> dict[str, list[str]]:
        """The cells of each of the manifests' other columns."""
        rows = [dict(u.attributes) for u in self.utterances]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name, "") for row in rows] for name in names}

    @cached_property
    def _subsets_by_column(self) -> dict[str, list[str]]:
        """The categorical `_attributes`, with each value in its first spelling."""
        subsets = {}
        for name, cells in self._attributes.items():
            first_spellings: dict[str, str] = {}
            spellings = {
                cell: first_spellings.setdefault(canonicalise_text(value), value)
                for cell in dict.fromkeys(cells)
                if (value := clear_missing_value(cell))
            }
            if 0 < len(first_spellings) <= MAX_COLUMN_VALUES:
                subsets[name] = [spellings.get(cell, "") for cell in cells]
        return subsets

    def _compute_condition_metrics(self, condition: str) -> dict[str, Any]:
        corpora = [u.corpus or "all" for u in self.utterances]
        return self._compute_metrics(condition, slice(None), self.groups, 0) | {
            "no_speech": int((~self.get_speech_mask(condition)).sum()),
            "by_fold": self._compute_metrics_by_subset(condition, self.folds),
            "by_corpus": self._compute_metrics_by_subset(condition, corpora),
            "by_column": {
                name: self._compute_metrics_by_subset(condition, subsets)
                for name, subsets in self._subsets_by_column.items()
            },
        }

    def _compute_metrics_by_subset(self, condition: str, subsets: list[str]) -> dict[str, Any]:
        names, subset_indices = np.unique(subsets, return_inverse=True)
        return {
            name: self.compute_subset_metrics(condition, subset_indices == index)
            for index, name in enumerate(names.tolist())
            if name
        }


@dataclass
class BinaryResults(Results):
    """The results of a binary task.

    Attributes:
        thresholds: The decision threshold of each utterance's fold, shape (utterances,).
    """

    main_metric = "eer"
    logged_metrics = ("eer", "average_recall", "anger_recall", "false_alarm_rate", "auc", "cllr")

    thresholds: np.ndarray

    def get_decisions(self, condition: str, column: int = 0) -> np.ndarray:
        """Return whether each score exceeds its threshold, which is 0 for a branch alone."""
        return self.scores[condition][:, column] > (0 if column else self.thresholds)

    def _compute_metrics(
        self, condition: str, rows: np.ndarray | slice, groups: np.ndarray | None, column: int
    ) -> dict[str, Any]:
        scores, decisions = self.scores[condition][:, column], self.get_decisions(condition, column)
        return compute_metrics(scores[rows], decisions[rows], self.angry[rows], groups)

    def _compute_condition_metrics(self, condition: str) -> dict[str, Any]:
        labels, negative = np.array([u.emotion for u in self.utterances]), ~self.angry
        rates = compute_rates_by_label(labels[negative], self.get_decisions(condition)[negative])
        return super()._compute_condition_metrics(condition) | {"false_alarms_by_emotion": rates}

    def _get_score_columns(self, condition: str) -> _Columns:
        return {
            "label": self.angry.astype(int).tolist(),
            **self._get_branch_columns(condition, 0, "score"),
            "angry": self.get_decisions(condition).astype(int).tolist(),
        }

    def _get_branch_columns(self, condition: str, column: int, branch: str) -> _Columns:
        return {branch: self.scores[condition][:, column].round(_SCORE_DECIMALS).tolist()}


@dataclass
class MulticlassResults(Results):
    """The results of a multi-class task. The scores are log posteriors.

    Attributes:
        class_names: The name of each class index.
    """

    main_metric = "unweighted_average_recall"
    logged_metrics = (main_metric, "accuracy")

    class_names: list[str]

    @cached_property
    def labels(self) -> np.ndarray:
        """Class indices, shape (utterances,)."""
        return np.array([u.label for u in self.utterances])

    def get_predictions(self, condition: str, column: int = 0) -> np.ndarray:
        """Return the most probable class of each utterance, or `NO_PREDICTION` without speech."""
        best = self.scores[condition][..., column].argmax(1)
        return np.where(self.get_speech_mask(condition), best, NO_PREDICTION)

    def compute_metrics(self) -> dict[str, Any]:
        return super().compute_metrics() | {"classes": self.class_names}

    def _compute_metrics(
        self, condition: str, rows: np.ndarray | slice, groups: np.ndarray | None, column: int
    ) -> dict[str, Any]:
        predictions = self.get_predictions(condition, column)[rows]
        return compute_class_metrics(predictions, self.labels[rows], self.class_names, groups)

    def _get_score_columns(self, condition: str) -> _Columns:
        names = [*self.class_names, ""]  # `NO_PREDICTION` selects the last
        return {
            "label": [names[label] for label in self.labels],
            "score": self.scores[condition][..., 0].max(1).round(_SCORE_DECIMALS).tolist(),
            "prediction": [names[index] for index in self.get_predictions(condition)],
            **self._get_branch_columns(condition, 0, "score"),
        }

    def _get_branch_columns(self, condition: str, column: int, branch: str) -> _Columns:
        scores = self.scores[condition][..., column].round(_SCORE_DECIMALS).T.tolist()
        return {f"{branch}_{name}": x for name, x in zip(self.class_names, scores, strict=True)}
