"""Plots as PNG bytes. matplotlib is imported on first use, because the import is slow."""

import io
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from anger.data.labels import DEFAULT_TARGET
from anger.text import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from anger.models.detector import Branch, Detector

_DET_TICKS_PERCENT = np.array([0.5, 1, 2, 5, 10, 20, 40, 60, 80])


def plot_det_curves(
    scores: Mapping[str, np.ndarray], angry: np.ndarray, title: str, target: str = DEFAULT_TARGET
) -> bytes:
    """Plot detection error trade-off (DET) curves on probit axes.

    Args:
        scores: Scores of shape (utterances,) for each curve's name.
        angry: Boolean labels, shape (utterances,).
        title: The plot's title.
        target: The name of the positive class.
    """
    axes = _create_axes(title, "False alarms (%)", f"Missed {target} utterances (%)", height=5.6)
    limits = _compute_probit([0.003, 0.85])
    axes.plot(limits, limits, color="0.7", linewidth=0.8, linestyle="--")
    for name, values in scores.items():
        thresholds = np.append(np.unique(values), np.inf)
        misses, rejections = (
            np.sort(values[mask]).searchsorted(thresholds) / mask.sum() for mask in (angry, ~angry)
        )
        x, y = _compute_probit([1 - rejections, misses])
        axes.plot(x, y, label=_escape_mathtext(name))
    ticks = _compute_probit(_DET_TICKS_PERCENT / 100)
    labels = [f"{tick:g}" for tick in _DET_TICKS_PERCENT]
    axes.set(xticks=ticks, yticks=ticks, xticklabels=labels, yticklabels=labels)
    axes.set(xlim=limits, ylim=limits)
    axes.legend(loc="upper right")
    return _render_png(axes)


def plot_filter_responses(detector: "Detector") -> dict[str, bytes]:
    """Plot the modulation response of each branch that has an AR filter, keyed by image name."""
    return {
        f"modulation response/{name}": _plot_filter_response(branch, name)
        for name, branch in zip(detector.names, detector.branches, strict=True)
        if branch.filter.r
    }


def _plot_filter_response(branch: "Branch", branch_name: str) -> bytes:
    """Plot the static features' gains over half a period of the frequency response."""
    import torch

    from anger.features.cepstral import CepstralFrontEnd

    frontend, ar_filter = branch.frontend, branch.filter
    static_count = frontend.cepstra + 1 if isinstance(frontend, CepstralFrontEnd) else None
    frame_counts = frontend.count_frames(torch.tensor([1, 11]) * frontend.sample_rate)
    frames_per_second = int(frame_counts[1] - frame_counts[0]) / 10
    title = f"AR filters of {branch_name}: static features and their mean"
    axes = _create_axes(title, "Modulation frequency (Hz)", "Gain (dB)")
    taps_by_name = (
        {"least squares": ar_filter.least_squares_taps, "learned": None}
        if ar_filter.learnable
        else {"least squares": None}
    )
    frequencies = torch.linspace(0, 0.5 / ar_filter.s, 100, device=ar_filter.taps.device)
    hertz = frequencies.cpu().numpy() * frames_per_second
    for index, (name, taps) in enumerate(taps_by_name.items()):
        response = ar_filter.compute_gain(frequencies, taps)[:static_count]
        gains = 20 * response.clamp(min=1e-3).log10().numpy(force=True)
        axes.plot(hertz, gains.T, color=f"C{index}", alpha=0.25, linewidth=0.8)
        axes.plot(hertz, gains.mean(0), color=f"C{index}", linewidth=2, label=name)
    axes.legend(loc="lower left")
    return _render_png(axes)


def plot_recall_curves(curves: Mapping[str, Sequence[float]], title: str) -> bytes:
    """Plot `curves`, which map a name to the recalls with 1, 2, ... top-ranked features."""
    axes = _create_axes(title, "Best-ranked features used", "Recall (%)")
    for name, recalls in curves.items():
        axes.plot(np.arange(len(recalls)) + 1, 100 * np.array(recalls), label=name)
    axes.legend(loc="lower right")
    return _render_png(axes)


def plot_dialog_lengths(distributions: Mapping[str, Sequence[float]]) -> bytes:
    """Plot Figure 1 of Neiberg and Elenius (2008).

    Args:
        distributions: For `neutral`, `emphatic` or `negative`, the fraction of that class's
            dialogs with 1, 2, ... turns.
    """
    axes = _create_axes("Length of dialogs", "Turns in the dialog", "Dialogs of that class (%)")
    styles = {"neutral": "C0o-", "emphatic": "C1s--", "negative": "C3^-"}
    for name, fractions in distributions.items():
        turn_counts, percentages = range(1, len(fractions) + 1), 100 * np.array(fractions)
        axes.plot(turn_counts, percentages, styles[name], label=name, markersize=4, clip_on=False)
        axes.set_xticks(turn_counts)
    axes.set_ylim(bottom=0)
    axes.legend()
    return _render_png(axes)


def _compute_probit(probabilities: ArrayLike) -> np.ndarray:
    return np.vectorize(NormalDist().inv_cdf)(np.clip(probabilities, 1e-5, 1 - 1e-5))


def _create_axes(title: str, x_label: str, y_label: str, height: float = 4.2) -> "Axes":
    from matplotlib.figure import Figure

    # Margins and label positions are fixed: automatic layout measures every tick label again.
    figure = Figure(figsize=(6, height), dpi=110)
    axes = figure.add_axes((0.12, 0.55 / height, 0.85, 1 - 0.95 / height))
    axes.set(xlabel=x_label, ylabel=_escape_mathtext(y_label))
    axes.xaxis.set_label_coords(0.5, -0.3 / (height - 0.95))
    axes.yaxis.set_label_coords(-0.095, 0.5)
    axes.set_title(_escape_mathtext(title), y=1, fontsize=11)
    axes.grid(alpha=0.3)
    return axes


def _escape_mathtext(text: str) -> str:
    return escape_control_characters(text).replace("$", r"\$")


def _render_png(axes: "Axes") -> bytes:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    output = io.BytesIO()
    FigureCanvasAgg(axes.figure).print_png(output, pil_kwargs={"compress_level": 1})  # type: ignore[arg-type]
    return output.getvalue()
