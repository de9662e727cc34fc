"""A branch's trainable tensors as flat offsets from their values before gradient training."""

from typing import cast

import torch
from torch import Tensor

from anger.models.backends.gmm_pair import GMMPair
from anger.models.detector import Branch


class BranchOffsets:
    """Maps flat vectors of offsets to the tensors of `branch`, which itself does not change.

    Taps and GMMs move in their natural scale, so that one learning rate suits all of them. Weight
    decay on the offsets is a pull towards the initial values.

    Args:
        branch: The branch after the least-squares fit and EM.
        train_gmms: Whether a GMM back end is trainable.

    Attributes:
        parameters: The initial value of each tensor that the optimizer updates.
        buffers: The same for a network's buffers, such as the statistics of batch normalisation.
    """

    def __init__(self, branch: Branch, train_gmms: bool) -> None:
        self.branch, backend = branch, branch.backend
        self.has_gmms = isinstance(backend, GMMPair)
        state = branch.state_dict()
        names = ["filter.taps", "filter.bias"] if branch.filter.learnable else []
        self.buffers: dict[str, Tensor] = {}
        if self.has_gmms:
            names += [name for name in state if train_gmms and name.startswith("backend.")]
        else:
            names += [name for name, p in backend.named_parameters("backend") if p.requires_grad]
            self.buffers = {
                name: buffer
                for name, buffer in backend.named_buffers("backend")
                if name in state and buffer.dtype != torch.bool
            }
        self.parameters = {name: state[name] for name in sorted(names)}
        self.parameter_count = sum(tensor.numel() for tensor in self.parameters.values())
        self.buffer_count = sum(tensor.numel() for tensor in self.buffers.values())

    def compute_tensors(
        self, parameter_offsets: Tensor, buffer_offsets: Tensor
    ) -> dict[str, Tensor]:
        """Return new tensors by name, for offsets `(parameter_count,)` and `(buffer_count,)`."""
        tensors = {
            name: self._move_parameter(name, offset)
            for name, offset in _split_offsets(parameter_offsets, self.parameters).items()
        }
        for name, offset in _split_offsets(buffer_offsets, self.buffers).items():
            initial = self.buffers[name]
            offset = offset if initial.is_floating_point() else offset.round()
            tensors[name] = initial + offset.to(initial.dtype)
        return tensors

    def compute_buffer_offsets(self, tensors: dict[str, Tensor]) -> Tensor:
        """Return the offsets `(buffer_count,)` of the buffers in `tensors`."""
        parts = [(tensors[name] - initial).flatten() for name, initial in self.buffers.items()]
        return torch.cat([self.branch.filter.bias[:0], *parts]).detach().float()

    def _move_parameter(self, name: str, offset: Tensor) -> Tensor:
        initial, pair = self.parameters[name], cast(GMMPair, self.branch.backend)
        if name == "filter.taps":
            return initial + offset * initial.square().mean(1, keepdim=True).sqrt()
        if not self.has_gmms:
            return initial + offset
        if name == "filter.bias":
            return initial + offset * pair.compute_feature_scales()
        return pair.apply_offset(name.removeprefix("backend."), offset)


def _split_offsets(offsets: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    sizes = [tensor.numel() for tensor in tensors.values()]
    parts = offsets.split(sizes) if sizes else []
    return {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}
