"""The plots of a sweep, as PNG bytes. matplotlib is imported on first use."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from anger.data.labels import DEFAULT_TARGET
from anger.evaluation.comparison import Metric
from anger.evaluation.sweep_summary import Ranking
from anger.reporting.plots import plot_det_curves
from anger.reporting.sweep_tables import format_overrides
from anger.reporting.tables import format_percent
from anger.text import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes

AR_KEYS = ("ar.r", "ar.s")
_MAX_PANELS = 18
_MAX_PANEL_COLUMNS = 3
_MAX_AXIS_VALUES = 16
_MAX_DET_CURVES = 6
_MAX_DET_PLOTS = 8
_MAX_TICK_LENGTH = 22
_MAX_TITLE_LENGTH = 46
_MAX_HORIZONTAL_TICK_CHARACTERS = 36


class HeatMap(NamedTuple):
    """One panel. `cells` maps a row's and a column's label to a fraction of 1."""

    title: str
    row_key: str
    column_key: str
    cells: Mapping[tuple[str, str], float]


def list_heat_maps(ranking: Ranking) -> list[HeatMap]:
    """Return heat maps of r by s for each component count, or else one of the first two keys.

    A cell is the mean over seeds, conditions and the other swept keys.
    """
    keys = ranking.varying_keys
    has_ar = any(key in keys for key in AR_KEYS)
    axis_keys = list(AR_KEYS) if has_ar else keys[:2]
    if len(axis_keys) < 2:
        return []
    other_keys = [key for key in keys if key not in axis_keys]
    panel_keys = [key for key in other_keys if key.endswith(".components")][:1]
    panels: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for setting, (_, estimate) in zip(ranking.settings, ranking.estimates, strict=True):
        values = dict(zip(AR_KEYS, map(str, setting.jobs[0].ar or ()), strict=False))
        row, column = ((values | setting.values).get(key, "") for key in axis_keys)
        panel = setting.values[panel_keys[0]] if panel_keys else ""
        panels[panel][row, column].append(estimate.mean)
    heat_maps = []
    for panel in _sort_values(panels):
        cells = {position: float(np.mean(means)) for position, means in panels[panel].items()}
        title = format_overrides(ranking.shared_values | dict.fromkeys(panel_keys, panel))
        if has_ar or all(len(set(axis)) <= _MAX_AXIS_VALUES for axis in zip(*cells, strict=True)):
            heat_maps.append(HeatMap(title, axis_keys[0], axis_keys[1], cells))
    return heat_maps


def plot_heat_maps(heat_maps: Sequence[HeatMap], metric: Metric) -> bytes:
    """Plot the first 18 `heat_maps` on one colour scale, on which lighter is better."""
    heat_maps = heat_maps[:_MAX_PANELS]
    errors = [metric.convert_to_error(x) for heat_map in heat_maps for x in heat_map.cells.values()]
    low, high = min(errors), max(errors)
    panels = _create_panels(len(heat_maps))
    for axes, (title, row_key, column_key, cells) in zip(panels, heat_maps, strict=True):
        rows, columns = map(_sort_values, zip(*cells, strict=True))
        image = np.full((len(rows), len(columns)), np.nan)
        for (row, column), value in cells.items():
            y, x = rows.index(row), columns.index(column)
            image[y, x] = metric.convert_to_error(value)
            colour = "white" if image[y, x] > (low + high) / 2 else "black"
            size = min(10, 60 / max(image.shape))
            axes.text(x, y, format_percent(value), ha="center", va="center", c=colour, size=size)
        axes.imshow(image, cmap="viridis_r", aspect="auto", vmin=low, vmax=high)
        axes.set_yticks(range(len(rows)), [_format_label(row) for row in rows])
        _set_x_labels(axes, columns)
        title = ", ".join(filter(None, [f"{metric.label} (%)", title]))
        axes.set_title(_format_label(title, _MAX_TITLE_LENGTH), fontsize=10)
        axes.set_xlabel(_format_label(column_key, _MAX_TITLE_LENGTH))
        axes.set_ylabel(_format_label(row_key, _MAX_TITLE_LENGTH))
    return _render_panels(panels)


def plot_key_effects(ranking: Ranking) -> bytes:
    """Plot each setting's mean against each swept key, with the best setting marked."""
    keys = ranking.varying_keys[:_MAX_PANELS]
    percentages = np.array([100 * estimates.overall.mean for estimates in ranking.estimates])
    panels = _create_panels(len(keys))
    for axes, key in zip(panels, keys, strict=True):
        values = [setting.values[key] for setting in ranking.settings]
        labels, numbers = _sort_values(values), _parse_numbers(values)
        if numbers is not None and (len(labels) > 8 or max(map(len, labels)) > 8):
            positions = numbers
            axes.set_xscale("log" if numbers.max() / 50 > numbers.min() > 0 else "linear")
        else:
            positions = np.array([labels.index(value) for value in values])
            means = np.bincount(positions, percentages) / np.bincount(positions)
            axes.plot(means, "_", color="0.4", markersize=24, markeredgewidth=2)
            axes.set_xlim(-0.5, len(labels) - 0.5)
            _set_x_labels(axes, labels)
        axes.plot(positions, percentages, "o", alpha=0.6)
        axes.plot(positions[0], percentages[0], "C3*", markersize=13)
        axes.set_xlabel(_format_label(key, _MAX_TITLE_LENGTH))
        axes.set_ylabel(f"{ranking.metric.label} (%)")
        axes.grid(axis="y", alpha=0.3)
    return _render_panels(panels)


def plot_best_det_curves(ranking: Ranking) -> dict[str, bytes]:
    """Overlay the first seed of the six best settings, for each of the first eight conditions."""
    first, keys, runs = ranking.settings[0].runs[0], ranking.varying_keys, {}
    for rank, setting in enumerate(ranking.settings[:_MAX_DET_CURVES], start=1):
        name = format_overrides({key: setting.values[key] for key in keys})
        runs[f"{rank}. {_shorten_text(name, _MAX_TITLE_LENGTH)}"] = next(
            run for run in setting.runs if run.evaluation_set == first.evaluation_set
        )
    angry = np.array(first.evaluation_set.labels) == "1"
    target = ranking.settings[0].jobs[0].metrics.get("target", DEFAULT_TARGET)
    return {
        f"DET curves, {condition}": plot_det_curves(
            {name: run.scores[condition] for name, run in runs.items()}, angry, condition, target
        )
        for condition in list(first.scores)[:_MAX_DET_PLOTS]
    }


def _parse_numbers(values: Sequence[str]) -> np.ndarray | None:
    with suppress(ValueError):
        return np.asarray_chkfinite(values, float)
    return None


def _sort_values(values: Iterable[str]) -> list[str]:
    """Return the distinct `values`, in numerical order if all are numbers."""
    labels = sorted(set(values))
    return labels if _parse_numbers(labels) is None else sorted(labels, key=float)


def _shorten_text(text: str, length: int) -> str:
    """Cut the middle: paths and overrides tend to differ at their ends."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def _format_label(text: str, length: int = _MAX_TICK_LENGTH) -> str:
    return escape_control_characters(_shorten_text(text, length)).replace("$", r"\$")


def _set_x_labels(axes: "Axes", labels: Sequence[str]) -> None:
    axes.set_xticks(range(len(labels)), [_format_label(label) for label in labels])
    if len(labels) * max(map(len, labels)) > _MAX_HORIZONTAL_TICK_CHARACTERS:
        for tick_label in axes.get_xticklabels():
            tick_label.set(rotation=30, horizontalalignment="right")


def _create_panels(count: int) -> list["Axes"]:
    from matplotlib.figure import Figure

    column_count = min(count, _MAX_PANEL_COLUMNS)
    row_count = -(-count // column_count)
    size = (5.6, 4.2) if count == 1 else (4.2 * column_count, 3.5 * row_count)
    figure = Figure(figsize=size, dpi=90, layout="tight")
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _render_panels(panels: list["Axes"]) -> bytes:
    output = io.BytesIO()
    panels[0].figure.canvas.print_figure(output, format="png")
    return output.getvalue()
