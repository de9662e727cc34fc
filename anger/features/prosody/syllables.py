"""Pseudo-syllables (unvoiced, voiced, unvoiced), the pauses between them, and their durations."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from anger.features.prosody.frames import FRAME_RATE
from anger.features.prosody.segments import Segments

_SILENCE_DB = 30  # below the utterance's loudest frame
_MIN_NUCLEUS_FRAMES = 4
_MAX_MARGIN_FRAMES = 15
_MIN_PAUSE_FRAMES = 5
_INFINITE_DISTANCE = 2**40


class Syllables:
    """The pseudo-syllables of a batch.

    A nucleus is a run of at least 4 voiced, non-silent frames. Every other non-silent frame
    belongs to the nearest nucleus within 15 frames, unless silence separates them.

    Args:
        f0: (batch, frames), 0 where unvoiced and in the padding.
        intensity: (batch, frames), 0 in the padding.

    Attributes:
        nucleus_indices: The utterance and frame indices of the frames of all nuclei.
        nuclei: Those frames, grouped by syllable.
        span_indices: The utterance and frame indices of the frames of all syllables.
        spans: Those frames, grouped by syllable.
        utterances: The syllables, grouped by utterance.
    """

    def __init__(self, f0: Tensor, intensity: Tensor) -> None:
        threshold = (intensity.amax(1, keepdim=True) - _SILENCE_DB).clamp_min(0)
        self._is_active = intensity > threshold
        self._is_voiced = _remove_short_runs(self._is_active & (f0 > 0), _MIN_NUCLEUS_FRAMES)

        backward, forward = _compute_distances(self._is_voiced)
        backward_to_silence, forward_to_silence = _compute_distances(~self._is_active)
        backward = backward.where(backward < backward_to_silence, _INFINITE_DISTANCE)
        forward = forward.where(forward < forward_to_silence, _INFINITE_DISTANCE)
        onsets = _find_onsets(self._is_voiced)
        syllable_ids = onsets.flatten().cumsum(0).view_as(onsets) - 1 + (forward < backward)
        utterance_ids = onsets.nonzero()[:, 0]

        self.nucleus_indices = self._is_voiced.nonzero(as_tuple=True)
        self.nuclei = Segments(syllable_ids[self.nucleus_indices], len(utterance_ids))
        self.span_indices = (backward.minimum(forward) <= _MAX_MARGIN_FRAMES).nonzero(as_tuple=True)
        self.spans = Segments(syllable_ids[self.span_indices], len(utterance_ids))
        self.utterances = Segments(utterance_ids, len(f0))

    def compute_durations(self) -> dict[str, Tensor]:
        """Return the duration features (batch,), ignoring leading and trailing silence."""
        backward, forward = _compute_distances(self._is_active)
        in_utterance = backward.maximum(forward) < self._is_active.shape[1]
        is_pause = _remove_short_runs(in_utterance & ~self._is_active, _MIN_PAUSE_FRAMES)
        silence_seconds = is_pause.sum(1).float() / FRAME_RATE
        return {
            "silence duration": silence_seconds,
            "silence mean duration": silence_seconds / _find_onsets(is_pause).sum(1),
            "syllable mean duration": self.utterances.mean(self.spans.sizes.float() / FRAME_RATE),
            "fraction voiced": self._is_voiced.sum(1).float() / in_utterance.sum(1),
        }


def _compute_distances(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distances (batch, frames) to the previous and to the next True in `mask`.

    Where there is none, the distance is at least `_INFINITE_DISTANCE`.
    """
    index = torch.arange(mask.shape[1], device=mask.device)

    def compute_backward_distances(flags: Tensor) -> Tensor:
        return index - index.where(flags, -_INFINITE_DISTANCE).cummax(1).values

    return compute_backward_distances(mask), compute_backward_distances(mask.flip(1)).flip(1)


def _remove_short_runs(mask: Tensor, min_length: int) -> Tensor:
    """Return `mask` (batch, frames) without its runs of fewer than `min_length` frames."""
    backward, forward = _compute_distances(~pad(mask, (1, 1)))
    return (backward + forward > min_length)[:, 1:-1]


def _find_onsets(mask: Tensor) -> Tensor:
    return mask & ~pad(mask, (1, -1))
