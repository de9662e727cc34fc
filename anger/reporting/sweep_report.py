"""A sweep's summary files: `summary.csv`, `report.html`, the heat maps and the corpus matrix."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2

from anger.evaluation.comparison import EER, UAR, Metric
from anger.evaluation.sweep_summary import (
    Ranking,
    SweepJob,
    group_settings,
    list_varying_keys,
    rank_settings,
)
from anger.files import encode_text
from anger.reporting import sweep_plots, sweep_tables
from anger.reporting.corpus_matrix import compute_corpus_matrices
from anger.reporting.sweep_plots import AR_KEYS, HeatMap
from anger.reporting.sweep_tables import SELECTION_NOTE, format_overrides
from anger.reporting.tables import format_percent, format_text_table
from anger.text import format_csv

SUMMARY_FILES = ["summary.csv", "report.html", "eer_heatmap.png", "matrix.csv", "matrix.png"]
_MAX_PLOTTED_RANKINGS = 4
_MAX_TERMINAL_ROWS = 20


class SweepReport:
    """The summary of `jobs`, which may include failed ones."""

    def __init__(self, jobs: Sequence[SweepJob]) -> None:
        self.jobs, self.settings = jobs, group_settings(jobs)
        self.rankings = rank_settings(self.settings)
        self.matrices = compute_corpus_matrices(self.settings)

    def format_text(self) -> str:
        """Format the matrices, or else the best settings, for a terminal; "" for `train`."""
        if self.matrices:
            return "\n\n".join(format_text_table(matrix.build_table()) for matrix in self.matrices)
        tables = map(sweep_tables.build_setting_table, self.rankings)
        parts = [format_text_table(t._replace(rows=t.rows[:_MAX_TERMINAL_ROWS])) for t in tables]
        return "\n\n".join(parts + [SELECTION_NOTE] * self._has_selection())

    def create_files(self) -> dict[str, bytes]:
        """Return the content of each of `SUMMARY_FILES` that applies, by name."""
        rows = sweep_tables.list_summary_rows(self.settings, self.rankings)
        files, images = {"summary.csv": _encode_csv(rows)}, {}
        if self.matrices:
            matrix_rows = [row for matrix in self.matrices for row in matrix.list_csv_rows()]
            files["matrix.csv"] = _encode_csv(matrix_rows)
        for metric in (EER, UAR):
            if heat_maps := self._list_heat_maps(metric):
                images[metric.label] = image = sweep_plots.plot_heat_maps(heat_maps, metric)
                if self.matrices:
                    files.setdefault("matrix.png", image)
                elif metric == EER and heat_maps[0].row_key in AR_KEYS:
                    files["eer_heatmap.png"] = image
        return files | {"report.html": encode_text(self._render_page(images))}

    def _has_selection(self) -> bool:
        return any(len(ranking.settings) > 1 for ranking in self.rankings)

    def _list_heat_maps(self, metric: Metric) -> list[HeatMap]:
        if self.matrices:
            return [matrix.build_heat_map() for matrix in self.matrices if matrix.metric == metric]
        rankings = (ranking for ranking in self.rankings if ranking.metric == metric)
        return [panel for ranking in rankings for panel in sweep_plots.list_heat_maps(ranking)]

    def _render_page(self, heat_maps: Mapping[str, bytes]) -> str:
        environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
        environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
        swept_keys = list_varying_keys([job.overrides for job in self.jobs])
        fixed = {k: v for job in self.jobs for k, v in job.overrides.items() if k not in swept_keys}
        return environment.get_template("sweep.html.jinja").render(
            swept_keys=swept_keys,
            fixed_overrides=format_overrides(fixed),
            selection_note=self._has_selection() and SELECTION_NOTE,
            matrices=[matrix.build_table() for matrix in self.matrices],
            heat_maps=heat_maps,
            rankings=[
                _describe_ranking(ranking, has_plots=index < _MAX_PLOTTED_RANKINGS)
                for index, ranking in enumerate(self.rankings)
            ],
            jobs=list(self._describe_jobs(swept_keys)),
            failed_count=sum(job.directory is None for job in self.jobs),
        )

    def _describe_jobs(self, swept_keys: list[str]) -> Iterator[dict[str, Any]]:
        for job in self.jobs:
            name = format_overrides({key: job.overrides.get(key, "") for key in swept_keys})
            link, outcome = None, f"failed: {job.error}"
            if job.scores:
                metric, conditions = job.scores.metric, job.metrics["conditions"].values()
                mean = sum(values[metric.key] for values in conditions) / len(conditions)
                link = f"{job.directory}/report.html"
                outcome = f"{metric.label} {format_percent(mean)}%"
            elif job.directory:
                link, outcome = f"{job.directory}/model.safetensors", "trained"
            yield {"number": job.number, "name": name or "job", "link": link, "outcome": outcome}


def _describe_ranking(ranking: Ranking, has_plots: bool) -> dict[str, Any]:
    best, (conditions, estimate) = ranking.settings[0], ranking.estimates[0]
    tables, images = [sweep_tables.build_setting_table(ranking)], {}
    if len(conditions) > 1:
        tables.append(sweep_tables.build_condition_table(ranking))
    if has_plots and len(ranking.settings) > 1:
        images["Each setting against each swept key"] = sweep_plots.plot_key_effects(ranking)
        if ranking.metric == EER:
            images |= sweep_plots.plot_best_det_curves(ranking)
    return {
        "best": format_overrides(best.values) if len(ranking.settings) > 1 else None,
        "result": f"{ranking.metric.label} {format_percent(estimate.mean)}%",
        "tables": tables,
        "images": images,
    }


def _encode_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    columns = list(dict.fromkeys(column for row in rows for column in row)) or ["condition"]
    return encode_text(format_csv([columns, *(map(row.get, columns) for row in rows)]))
