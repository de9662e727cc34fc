"""The base class of the front ends, and functions that run one on a batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anger.errors import AngerError
from anger.parallel import parallel_map
from anger.settings import ModuleWithSettings
from anger.torch_private import FixedBufferDtypeModule


class FrontEnd(FixedBufferDtypeModule, ModuleWithSettings):
    """Base class of the modules that map waveforms to frames of features.

    A subclass sets `sample_rate` and `features`, and implements either `compute_frames` for one
    utterance, or `compute_features` and `count_frames` for a padded batch. An utterance's features
    must not depend on padding or on the rest of the batch. A front end has no learned state, and
    its constructor takes only JSON values, because they are stored in model files and feature
    cache keys. `repr` prints the arguments that it keeps as attributes of the same name.

    The output has the module's dtype. The computation is in float32 under autocast and after
    `half()` or `bfloat16()`. After `double()`, it is in float64 if `supports_gradients`.

    Attributes:
        sample_rate: The sample rate of the waveforms, in Hz.
        features: The number of features per frame.
        names: The name of each feature, or empty if the features are unnamed.
        sets: Named subsets of the feature indices.
        supports_gradients: Whether the output is differentiable with respect to the waveforms.
        supports_tracing: Whether `torch.export` and `torch.compile(fullgraph=True)` work.
            A dynamic sample count needs a minimum that gives two frames, such as 40 ms.
    """

    sample_rate: int
    features: int
    names: Sequence[str] = ()
    sets: Mapping[str, list[int]] = {}
    supports_gradients = True
    supports_tracing = True

    def forward(
        self,
        waveforms: Tensor | np.ndarray,
        lengths: Tensor | np.ndarray | Sequence[int] | None = None,
    ) -> Tensor:
        """Compute the features of a padded batch.

        Args:
            waveforms: (batch, samples), floats in ±1 or int16. The padding may hold any value.
            lengths: (batch,), the integer number of samples of each utterance. None means that
                there is no padding.

        Returns:
            (batch, frames, features), with zeros after each utterance's `count_frames` frames.
            A front end that pools over the utterance returns one frame.
        """
        use_float64 = self.dtype == torch.float64 and self.supports_gradients
        waveforms = _convert_waveforms(waveforms, torch.float64 if use_float64 else torch.float32)
        for tensor in chain(self.buffers(), self.parameters()):
            waveforms = waveforms.to(tensor.device)
            break
        if lengths is not None:
            lengths = _convert_lengths(lengths, waveforms)
        if waveforms.shape[0] == 0:
            return self._allocate_output(waveforms).to(self.dtype)
        if not self.supports_gradients:
            waveforms = waveforms.detach()
        device_type = waveforms.device.type
        is_autocast = not waveforms.is_meta and torch.is_autocast_enabled(device_type)
        with torch.autocast(device_type, enabled=False) if is_autocast else nullcontext():
            return self.compute_features(waveforms, lengths).to(self.dtype)

    def compute_frames(self, waveform: Tensor) -> Tensor | np.ndarray:
        """Return the (frames, features) of one utterance, (samples,), with at least one frame."""
        raise NotImplementedError

    def compute_features(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        """Implement `forward` for validated input. By default, call `compute_frames` on each row.

        Args:
            waveforms: (batch, samples), floats on the module's device, with at least one row.
            lengths: (batch,), int64 on the same device, or None if there is no padding.
        """
        utterances = [self.compute_frames(row) for row in unpad_waveforms(waveforms, lengths)]
        tensors = [torch.as_tensor(frames, device=waveforms.device) for frames in utterances]
        return pad_sequence(tensors, batch_first=True)

    def count_frames(self, lengths: Tensor) -> Tensor:
        """Return the number of frames (batch,), at least 1, for `lengths` (batch,) samples.

        By default, run the front end on noise of each length.
        """
        generator = torch.Generator().manual_seed(0)
        clips = (torch.randn(1, length, generator=generator) / 10 for length in lengths.tolist())
        return lengths.new_tensor([self(clip).shape[1] for clip in clips])

    def load_weights(self) -> None:
        """Download and load pretrained weights now instead of on first use, if there are any."""

    def get_weights_identity(self) -> dict[str, Any]:
        """Return the constructor arguments that pin the pretrained weights, if there are any.

        They are stored in the model file and are part of the feature cache key.
        """
        return {}

    def get_precision(self) -> str:
        """Return the arithmetic of the matrix products on the module's current device.

        It is part of the feature cache key, because it can differ between machines.
        """
        return "float32"

    def map_row_groups(
        self,
        function: Callable[[Tensor, Tensor | None], Tensor],
        waveforms: Tensor,
        lengths: Tensor | None,
        max_samples: int,
    ) -> Tensor:
        """Apply `function` in parallel to groups of rows, each trimmed to its longest utterance.

        Args:
            function: Has the signature of `compute_features`.
            waveforms: (batch, samples).
            lengths: (batch,), or None if there is no padding.
            max_samples: The approximate maximum of samples per group, unless one row has more.

        Returns:
            (batch, frames, features).
        """
        if not can_write_in_place(waveforms):
            return function(waveforms, fill_missing_lengths(lengths, waveforms))
        batch_size, sample_count = waveforms.shape
        sample_counts = [sample_count] * batch_size if lengths is None else lengths.tolist()
        # A power of two of equal groups keeps 2, 4 or 8 threads equally busy.
        group_count = 2 ** (batch_size * sample_count // max_samples).bit_length()
        group_size = -(-batch_size // group_count)
        if lengths is None and batch_size <= group_size:
            return function(waveforms, None)
        output = self._allocate_output(waveforms)

        def compute_group(start: int) -> None:
            rows = slice(start, start + group_size)
            shortest, longest = min(sample_counts[rows]), max(sample_counts[rows])
            group_lengths = None if lengths is None or shortest == longest else lengths[rows]
            features = function(waveforms[rows, :longest], group_lengths)
            output[rows, : features.shape[1]] = features
            output[rows, features.shape[1] :] = 0

        parallel_map(compute_group, range(0, batch_size, group_size), waveforms.device)
        return output

    def _allocate_output(self, waveforms: Tensor) -> Tensor:
        batch_size, sample_count = waveforms.shape
        frame_count = int(self.count_frames(torch.tensor([sample_count], device="cpu")))
        return waveforms.new_empty(batch_size, frame_count, self.features)


def check_sample_rate(sample_rate: int) -> None:
    """Raise `AngerError` unless `sample_rate` is 8000 or 16000."""
    if not isinstance(sample_rate, int) or sample_rate not in (8000, 16000):
        raise AngerError(f"sample_rate must be 8000 or 16000, not {sample_rate!r}")


def can_write_in_place(tensor: Tensor) -> bool:
    """Return whether neither autograd nor a tracer records the operations on `tensor`."""
    return not (torch.compiler.is_compiling() or tensor.requires_grad)


def create_length_mask(lengths: Tensor, size: int) -> Tensor:
    """Return a mask (batch, size) that is True for the first `lengths` (batch,) of each row."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def fill_missing_lengths(lengths: Tensor | None, waveforms: Tensor) -> Tensor:
    """Return `lengths` (batch,), or the full length of each row of `waveforms` if it is None."""
    batch_size, sample_count = waveforms.shape
    if lengths is None:
        return torch.full((batch_size,), sample_count, dtype=torch.long, device=waveforms.device)
    return lengths


def unpad_waveforms(waveforms: Tensor, lengths: Tensor | None) -> list[Tensor]:
    """Validate a padded batch as `FrontEnd.forward` does, and return each row's (samples,)."""
    is_double = getattr(waveforms, "dtype", None) == torch.float64
    waveforms = _convert_waveforms(waveforms, torch.float64 if is_double else torch.float32)
    if lengths is None:
        return list(waveforms)
    sample_counts = _convert_lengths(lengths, waveforms).tolist()
    return [row[:count] for row, count in zip(waveforms, sample_counts, strict=True)]


def extract_unpadded_features(
    frontend: FrontEnd, waveforms: Tensor, lengths: Tensor | None
) -> list[Tensor]:
    """Run `frontend` on a padded batch, and return each utterance's (frames, features)."""
    if lengths is not None and type(frontend).count_frames is FrontEnd.count_frames:
        # The default `count_frames` would run the front end a second time.
        return [frontend(row[None])[0] for row in unpad_waveforms(waveforms, lengths)]
    padded = frontend(waveforms, lengths)
    if lengths is None:
        return list(padded)
    frame_counts = frontend.count_frames(_convert_to_tensor("lengths", lengths).long()).tolist()
    return [frames[:count] for frames, count in zip(padded, frame_counts, strict=True)]


@torch.no_grad()
def extract_features(
    frontend: FrontEnd, clips: Sequence[np.ndarray], device: torch.device
) -> list[Tensor]:
    """Run `frontend` on clips of any lengths, in batches of similar length.

    Args:
        frontend: A front end on `device`.
        clips: Waveforms (samples,) at the front end's sample rate.
        device: The device to compute on.

    Returns:
        The (frames, features) of each clip. An empty clip has no frames.
    """
    max_batch_samples = 2**20 if device.type == "cpu" else 2**25
    pending = sorted((i for i, clip in enumerate(clips) if len(clip)), key=lambda i: -len(clips[i]))
    results = [torch.empty(0, frontend.features, dtype=frontend.dtype, device=device)] * len(clips)
    while pending:
        batch_size = max(1, max_batch_samples // len(clips[pending[0]]))
        indices, pending = pending[:batch_size], pending[batch_size:]
        waveforms = pad_sequence([torch.from_numpy(clips[i]) for i in indices], batch_first=True)
        lengths = torch.tensor([len(clips[i]) for i in indices], device="cpu")
        features = extract_unpadded_features(frontend, waveforms.to(device), lengths)
        for index, frames in zip(indices, features, strict=True):
            results[index] = frames
    return results


def _convert_to_tensor(name: str, values: object) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        array = np.asarray(values)
        # torch supports neither negative strides, read-only memory nor foreign byte order.
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise AngerError(
            f"{name} must be a tensor or a numeric array, not {type(values).__name__}"
        ) from error


def _convert_waveforms(values: object, dtype: torch.dtype) -> Tensor:
    waveforms = _convert_to_tensor("waveforms", values)
    if waveforms.ndim != 2:
        raise AngerError(f"waveforms must be (batch, samples), not {tuple(waveforms.shape)}")
    if waveforms.dtype == torch.int16:
        return waveforms.to(dtype) / 32768
    if not waveforms.is_floating_point():
        raise AngerError(f"waveforms must be floats in ±1 or int16, not {waveforms.dtype}")
    return waveforms.to(dtype)


def _convert_lengths(values: object, waveforms: Tensor) -> Tensor:
    lengths = _convert_to_tensor("lengths", values)
    batch_size, sample_count = waveforms.shape
    if lengths.shape != (batch_size,):
        raise AngerError(f"lengths must have shape ({batch_size},), not {tuple(lengths.shape)}")
    if batch_size > 0 and (lengths.is_floating_point() or lengths.dtype == torch.bool):
        raise AngerError(f"lengths must be integer sample counts, not {lengths.dtype}")
    if not torch.compiler.is_compiling():
        for length in lengths.tolist():
            if not 0 <= length <= sample_count:
                raise AngerError(f"lengths must be from 0 to {sample_count}, not {length}")
    return lengths.to(waveforms.device, torch.long)
