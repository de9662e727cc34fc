"""A back end with one hidden layer that imitates a teacher detector."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from anger.errors import AngerError, check_integer, check_number
from anger.models.backends.clipped import ClippedBackEnd
from anger.models.backends.pooled import StandardisedData
from anger.parallel import run_single_threaded

_MAX_HIDDEN_WEIGHTS = 2**24
_BATCH_SIZE = 192
_LEARNING_RATE, _WEIGHT_DECAY = 1e-3, 0.1
_SCORE_LOSS_WEIGHT = 0.05  # of the squared error in log odds; the projections' mean has 1
_NOISE_ROWS = 4096  # drawn once, because drawing noise costs more than a step


class Distilled(ClippedBackEnd):
    """A hidden layer of GELU units, trained on the outputs of `teacher` instead of on labels.

    It predicts the teacher's score, which also ranks the utterances within each class. As an
    auxiliary task, the same units predict random projections of the teacher's features.
    The linear `weights` stay zero until `anger adapt` changes them.

    Args:
        features: Number of features per frame.
        units: Number of hidden units.
        steps: Number of AdamW steps.
        noise: Standard deviation of the noise that training adds to the standardised inputs.
        pooling: See `PooledBackEnd`.
    """

    supports_references = False
    needs_teacher = True

    hidden_weights: Tensor  # (units, dimensions)
    hidden_biases: Tensor  # (units,)
    output_weights: Tensor  # (units,)

    def __init__(
        self,
        features: int,
        units: int = 128,
        steps: int = 700,
        noise: float = 0.7,
        pooling: str = "none",
    ) -> None:
        super().__init__(features, pooling)
        check_integer("backend.units", units, 1, _MAX_HIDDEN_WEIGHTS // self.dimensions)
        check_integer("backend.steps", steps, 10, 10**5)
        check_number("backend.noise", noise, 0, 10)
        self.units, self.steps, self.noise = units, steps, noise
        self.register_buffer("hidden_weights", self.weights.new_zeros(units, self.dimensions))
        self.register_buffer("hidden_biases", self.weights.new_zeros(units))
        self.register_buffer("output_weights", self.weights.new_zeros(units))

    def score_vectors(self, vectors: Tensor) -> Tensor:
        hidden = functional.gelu(vectors.inner(self.hidden_weights.double()) + self.hidden_biases)
        return super().score_vectors(vectors) + hidden.inner(self.output_weights.double())

    def solve_weights(self, data: StandardisedData) -> tuple[Tensor, Tensor]:
        if data.teacher_outputs is None:
            raise AngerError("a distilled back end needs teacher_outputs")
        self.fit_bounds(data)
        train = partial(self._train_network, data, data.teacher_outputs)
        # Gradient descent would amplify the rounding differences between thread counts.
        weights, biases, output_weights, output_biases = run_single_threaded(
            train, data.vectors.device
        )
        self.hidden_weights.copy_(weights * data.scale)
        self.hidden_biases.copy_(biases - self.hidden_weights.double() @ data.mean)
        self.output_weights.copy_(output_weights[0])
        return torch.zeros_like(data.mean), output_biases[0].double()

    @torch.enable_grad()
    def _train_network(self, data: StandardisedData, targets: Tensor) -> list[Tensor]:
        """Return the weights and biases of both layers, for `targets` (utterances, outputs)."""
        generator, device = torch.Generator().manual_seed(0), data.vectors.device
        parameters = [
            ((2 * torch.rand(shape, generator=generator) - 1) * inputs**-0.5).to(device)
            for outputs, inputs in [(self.units, self.dimensions), (targets.shape[1], self.units)]
            for shape in [(outputs, inputs), (outputs,)]
        ]
        hidden_layer, output_layer = parameters[:2], parameters[2:]
        optimizer = torch.optim.AdamW(
            [x.requires_grad_() for x in parameters], weight_decay=_WEIGHT_DECAY, fused=True
        )
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, self.steps)
        noise = self.noise * torch.randn(_NOISE_ROWS, self.dimensions, generator=generator)
        noise = noise.to(device)
        starts = torch.randint(_NOISE_ROWS - _BATCH_SIZE, (self.steps,), generator=generator)
        batches = data.sample_weights.cpu().multinomial(
            self.steps * _BATCH_SIZE, replacement=True, generator=generator
        )
        for rows, start in zip(batches.to(device).split(_BATCH_SIZE), starts.tolist(), strict=True):
            inputs = data.vectors[rows] + noise[start : start + _BATCH_SIZE]
            hidden = functional.gelu(functional.linear(inputs, *hidden_layer))
            outputs = functional.linear(hidden, *output_layer)
            errors = (outputs - targets[rows]).square().mean(0)
            optimizer.zero_grad()
            (_SCORE_LOSS_WEIGHT * errors[0] + errors[1:].mean()).backward()
            optimizer.step()
            scheduler.step()
        return [x.detach() for x in parameters]
