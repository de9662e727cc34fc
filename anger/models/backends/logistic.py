"""The logistic regression back end."""

from torch import Tensor

from anger.errors import check_number
from anger.models.backends.clipped import ClippedBackEnd
from anger.models.backends.pooled import StandardisedData
from anger.models.logistic_regression import fit_logistic_regression


class Logistic(ClippedBackEnd):
    """Logistic regression with an L2 penalty, suited to long vectors such as an encoder's.

    Each dimension is clipped to its range in the training data.

    Args:
        features: Number of features per frame.
        penalty: L2 penalty per dimension on the weighted mean loss, so that one value suits any
            number of utterances and dimensions.
        pooling: See `PooledBackEnd`.
        classes: See `BackEnd`. With it, the regression is multinomial.
    """

    def __init__(
        self,
        features: int,
        penalty: float = 5e-5,
        pooling: str = "none",
        classes: int | None = None,
    ) -> None:
        super().__init__(features, pooling, classes)
        check_number("backend.penalty", penalty, 1e-9, 1e3)
        self.penalty = penalty

    def solve_weights(self, data: StandardisedData) -> tuple[Tensor, Tensor]:
        self.fit_bounds(data)
        penalty = self.penalty * self.dimensions
        return fit_logistic_regression(
            data.vectors,
            data.labels,
            data.sample_weights,
            penalty,
            tolerance=1e-4,
            classes=self.classes,
        )
