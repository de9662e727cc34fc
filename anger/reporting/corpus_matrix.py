"""The train-by-test matrix of a sweep over `train_corpus`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anger.evaluation.comparison import Metric
from anger.evaluation.sweep_summary import Setting
from anger.reporting.sweep_plots import HeatMap
from anger.reporting.sweep_tables import format_overrides
from anger.reporting.tables import Table, format_percent

TRAIN_CORPUS_KEY = "train_corpus"


class CorpusMatrix(NamedTuple):
    """The matrix of one condition, for one choice of the other swept keys.

    Attributes:
        values: The other swept keys, and `condition`.
        metric: What the cells hold.
        rows: The mean over seeds by training corpus, then by test corpus; None where the test
            corpus lacks a class.
    """

    values: dict[str, str]
    metric: Metric
    rows: dict[str, dict[str, float | None]]

    @property
    def title(self) -> str:
        """The other swept keys and the condition."""
        return format_overrides(self.values)

    def list_csv_rows(self) -> list[dict[str, Any]]:
        """Return this matrix's rows of `matrix.csv`."""
        prefix = self.values | {"metric": self.metric.key}
        return [prefix | {TRAIN_CORPUS_KEY: name} | cells for name, cells in self.rows.items()]

    def build_table(self) -> Table:
        """Tabulate the matrix in percent."""
        columns = list(dict.fromkeys(name for cells in self.rows.values() for name in cells))
        rows = [
            [name, *(format_percent(cells.get(column)) for column in columns)]
            for name, cells in self.rows.items()
        ]
        title = f"{self.metric.label} (%) by training and test corpus, {self.title}"
        return Table(title, ["trained on", *columns], rows)

    def build_heat_map(self) -> HeatMap:
        """Return the panel of this matrix."""
        cells = {
            (row, column): value
            for row, values in self.rows.items()
            for column, value in values.items()
            if value is not None
        }
        return HeatMap(self.title, "trained on", "tested on", cells)


def compute_corpus_matrices(settings: Sequence[Setting]) -> list[CorpusMatrix]:
    """Return the matrices of the settings that sweep `train_corpus`; none for other sweeps."""
    matrices: dict[tuple, dict[str, dict[str, float | None]]] = defaultdict(dict)
    for setting in settings:
        others = dict(setting.values)
        if not setting.runs or (corpus := others.pop(TRAIN_CORPUS_KEY, "null")) == "null":
            continue
        metric = setting.runs[0].metric
        for condition in setting.runs[0].scores:
            seeds = [job.metrics["conditions"][condition]["by_corpus"] for job in setting.jobs]
            row = matrices[metric, *others.items(), ("condition", condition)][corpus] = {}
            for name in sorted({name for by_corpus in seeds for name in by_corpus}):
                values = [by_corpus.get(name, {}).get(metric.key) for by_corpus in seeds]
                row[name] = None if None in values else float(np.mean(values))
    return [
        CorpusMatrix(dict(items), metric, dict(sorted(rows.items())))
        for (metric, *items), rows in matrices.items()
    ]
