"""The back end with one GMM per class."""

from typing import Any

import torch
from torch import Tensor

from anger.errors import AngerError, check_integer, check_number
from anger.models.backends.base import BackEnd, compute_utterance_means
from anger.models.gmm.model import DiagonalGMM
from anger.models.gmm.schedule import EMSchedule

_SUBSAMPLED_TOLERANCE = 1e-3


class GMMPair(BackEnd):
    """Scores the mean over frames of `log p(frame | anger) - log p(frame | other)`.

    With `classes`, each class has a GMM, and its score is relative to that of the first class.

    Args:
        features: Number of features per frame.
        components: Gaussians per class.
        iterations: Maximum number of EM iterations.
        variance_floor: Minimum variance, as a fraction of the variance of the data.
        relevance: If given, EM trains one root GMM on both classes, and its means are then
            MAP-adapted to each class with this relevance factor.
        schedule: `subsampled` runs the early iterations on strided frames; `plain` uses all
            frames in every iteration.
        tolerance: EM stops when the mean log-likelihood gains less than this. The default is
            0.001 for `subsampled` and 0 for `plain`.
        classes: See `BackEnd`.
    """

    def __init__(
        self,
        features: int,
        components: int = 64,
        iterations: int = 20,
        variance_floor: float = 1e-3,
        relevance: float | None = None,
        schedule: str = "subsampled",
        tolerance: float | None = None,
        classes: int | None = None,
    ) -> None:
        super().__init__()
        check_integer("gmm.iterations", iterations, 1, 10_000)
        if relevance is not None:
            check_number("gmm.relevance", relevance, 1e-3, 1e6)
        if schedule not in ("subsampled", "plain"):
            raise AngerError(f"gmm.schedule must be subsampled or plain, not {schedule!r}")
        subsample = schedule == "subsampled"
        if tolerance is None:
            tolerance = _SUBSAMPLED_TOLERANCE if subsample else 0.0
        check_number("gmm.tolerance", tolerance, 0, 1e6)
        self.schedule, self.relevance = EMSchedule(iterations, subsample, tolerance), relevance
        self.classes = classes
        for name in self._list_gmm_names() if classes else ("anger", "other"):
            self.add_module(name, DiagonalGMM(components, features, variance_floor))
        adaptation = () if relevance is None else ("map_adaptation",)
        self.training_stages = ("gmm_initialisation", "em", *adaptation, "gradient_descent")

    @property
    def class_gmms(self) -> dict[str, DiagonalGMM]:
        """The GMMs by their attribute names, in the order of the class indices."""
        return {name: getattr(self, name) for name in self._list_gmm_names()}

    @property
    def first_gmm(self) -> DiagonalGMM:
        """The GMM of class 0. It holds the root GMM until MAP adaptation."""
        return getattr(self, self._list_gmm_names()[0])

    def get_settings(self) -> dict[str, Any]:
        gmm, schedule = self.first_gmm, self.schedule
        return super().get_settings() | {
            "features": gmm.features,
            "components": gmm.components,
            "variance_floor": gmm.variance_floor,
            "schedule": "subsampled" if schedule.subsample else "plain",
            "iterations": schedule.iterations,
            "tolerance": schedule.tolerance,
        }

    def forward(self, frames: Tensor, frame_counts: Tensor) -> Tensor:
        densities = torch.stack([gmm(frames) for gmm in self.class_gmms.values()], dim=1)
        ratios = densities - densities[:, :1]
        ratios = ratios if self.classes else ratios[:, 1]
        return compute_utterance_means(ratios, frame_counts).to(ratios.dtype)

    def compute_feature_scales(self) -> Tensor:
        """Return the typical standard deviation `(features,)` within a component."""
        return (self.first_gmm.weights @ self.first_gmm.variances).sqrt()

    def apply_offset(self, name: str, offset: Tensor) -> Tensor:
        """Return the buffer `name` moved by an unconstrained `offset` in its natural scale."""
        gmm_name, _, buffer_name = name.rpartition(".")
        gmm = self.class_gmms[gmm_name]
        if buffer_name == "weights":
            return (gmm.weights.clamp(min=1e-30).log() + offset).softmax(0)
        if buffer_name == "variances":
            return gmm.variances * offset.exp()
        return torch.addcmul(gmm.means, offset, gmm.variances.sqrt())

    def _list_gmm_names(self) -> list[str]:
        return [f"class_{index}" for index in range(self.classes or 0)] or ["other", "anger"]
