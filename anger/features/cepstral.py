"""The base class of the mel-cepstral front ends: framing, FFT, filter bank and DCT."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from torchaudio.functional import create_dct, melscale_fbanks

from anger.errors import check_integer, check_number
from anger.features.frontend import FrontEnd, can_write_in_place, create_length_mask
from anger.features.temporal_filters import append_deltas
from anger.parallel import parallel_map

CEPSTRA = 12  # by default
MAX_FILTERS = 256
POWER_FLOOR = 1e-10
PRE_EMPHASIS = 0.97
# FFT input values per block. On a CPU, a block and its spectrum should fit in the L3 cache.
_CPU_BLOCK_SIZE = 2**20
_GPU_BLOCK_SIZE = 2**27


class CepstralFrontEnd(FrontEnd):
    """`cepstra + 1` static features of pre-emphasised speech, with deltas and delta-deltas.

    Only complete frames are used, except that a clip shorter than one frame is zero-padded.
    A subclass's constructor must call `register_transforms`.

    Args:
        sample_rate: The sample rate of the waveforms, in Hz.
        window_seconds: The length of the Hamming window, which is rounded to whole samples.
        hop_seconds: The time between frames, which is rounded likewise.
        cepstra: The number of cepstral coefficients after c0.
    """

    window: Tensor  # (frame_length,)
    padded_window: Tensor  # (fft_size,)
    filter_bank: Tensor  # (filters, bins)
    dct: Tensor  # (cepstra + 1, filters), c0 first

    def __init__(
        self, sample_rate: int, window_seconds: float, hop_seconds: float, cepstra: int
    ) -> None:
        super().__init__()
        check_integer("sample_rate", sample_rate, 1000, 384_000)
        check_number("frontend.window_seconds", window_seconds, 0.002, 1)
        check_number("frontend.hop_seconds", hop_seconds, 0.001, 1)
        check_integer("frontend.cepstra", cepstra, 1, MAX_FILTERS - 1)
        self.sample_rate, self.cepstra, self.features = sample_rate, cepstra, 3 * (cepstra + 1)
        self.window_seconds, self.hop_seconds = window_seconds, hop_seconds
        self.frame_length = round(window_seconds * sample_rate)
        self.hop_length = round(hop_seconds * sample_rate)

    def register_transforms(self, fft_size: int, filters: int, low: float, high: float) -> None:
        """Create the window, the filter bank and the DCT.

        Args:
            fft_size: The length that frames are zero-padded to.
            filters: The number of mel filters.
            low: The lower edge of the filter bank, in Hz.
            high: The upper edge of the filter bank, in Hz.
        """
        check_integer("frontend.filters", filters, self.cepstra + 1, MAX_FILTERS)
        check_number("frontend.high", high, 1, self.sample_rate / 2)
        check_number("frontend.low", low, 0, high - 1)
        self.fft_size, self.filters, self.low, self.high = fft_size, filters, low, high
        filter_bank = melscale_fbanks(fft_size // 2 + 1, low, high, filters, self.sample_rate)
        self.register_constant("window", torch.hamming_window(self.frame_length, periodic=False))
        padded_window = functional.pad(self.window, (0, fft_size - self.frame_length))
        self.register_constant("padded_window", padded_window)
        self.register_constant("filter_bank", filter_bank.T)
        self.register_constant("dct", create_dct(self.cepstra + 1, filters, "ortho").T)

    def count_frames(self, lengths: Tensor) -> Tensor:
        return 1 + (lengths - self.frame_length).clamp(min=0) // self.hop_length

    def compute_features(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        blocks_per_group = 8 if lengths is None else 4  # smaller groups contain less padding
        max_samples = blocks_per_group * self._get_block_frames(waveforms) * self.hop_length
        features = self.map_row_groups(self._compute_group, waveforms, lengths, max_samples)
        # Autograd cannot save a tensor from inference mode, but it can save a copy.
        is_inference = can_write_in_place(features) and features.is_inference()
        return features.clone() if is_inference else features

    def extract_frames(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        """Return the pre-emphasised frames (batch, frames, fft_size) of (batch, samples).

        A frame extends beyond `frame_length`, where `padded_window` is zero.
        """
        batch_size, sample_count = waveforms.shape
        tail_length = self.fft_size - self.frame_length
        if not can_write_in_place(waveforms):
            emphasised = waveforms - PRE_EMPHASIS * functional.pad(waveforms, (1, 0))[:, :-1]
            context = (0, tail_length)
            return split_into_frames(
                emphasised, lengths, self.frame_length, self.hop_length, context
            )
        emphasised = waveforms.new_empty(batch_size, sample_count + tail_length)
        current, previous = waveforms[:, 1:], waveforms[:, :-1]
        torch.sub(current, previous, alpha=PRE_EMPHASIS, out=emphasised[:, 1:sample_count])
        emphasised[:, : min(1, sample_count)] = waveforms[:, :1]
        emphasised[:, sample_count:] = 0
        return split_into_frames(emphasised, lengths, self.fft_size, self.hop_length)

    def compute_squared_spectra(self, frames: Tensor) -> Tensor:
        """Map frames to their FFT's squared real and imaginary parts, (batch, frames, 2 * bins)."""
        spectra = torch.fft.rfft(frames * self.padded_window.to(frames.dtype))
        return torch.view_as_real(spectra).flatten(2).square_()

    def compute_static_features(self, squared_spectra: Tensor) -> Tensor:
        """Map `compute_squared_spectra`'s output to static features (batch, frames, static)."""
        raise NotImplementedError

    def normalise_static_features(self, static: Tensor, mask: Tensor | None) -> Tensor:
        """Normalise (batch, frames, static) per utterance. `mask` is as in `append_deltas`."""
        raise NotImplementedError

    def postprocess_static_features(self, static: Tensor, lengths: Tensor | None) -> Tensor:
        """Normalise (batch, frames, static), append the deltas, and zero the padding."""
        if lengths is None:
            return append_deltas(self.normalise_static_features(static, None), None)
        mask = create_length_mask(self.count_frames(lengths), static.shape[1])[..., None]
        return append_deltas(self.normalise_static_features(static, mask), mask).where(mask, 0)

    def _get_block_frames(self, waveforms: Tensor) -> int:
        block_size = _CPU_BLOCK_SIZE if waveforms.is_cpu else _GPU_BLOCK_SIZE
        return max(1, block_size // self.fft_size)

    def _compute_group(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        frames = self.extract_frames(waveforms, lengths)
        if torch.compiler.is_compiling():
            features = self.postprocess_static_features(self._compute_block(frames), lengths)
            last_start = torch.sym_max(0, waveforms.shape[1] - self.frame_length)
            index = torch.arange(1 + last_start // self.hop_length, device=features.device)
            return features.index_select(1, index)
        block_count = -(-frames.shape[:2].numel() // self._get_block_frames(waveforms))
        # The operations are small, and their fixed cost is lowest in inference mode.
        with nullcontext() if frames.requires_grad else torch.inference_mode():
            if block_count == 1:
                static = self._compute_block(frames)
            else:
                blocks = frames.chunk(block_count, dim=1)
                static = torch.cat(parallel_map(self._compute_block, blocks, frames.device), dim=1)
            return self.postprocess_static_features(static, lengths)

    def _compute_block(self, frames: Tensor) -> Tensor:
        return self.compute_static_features(self.compute_squared_spectra(frames))


def round_up_to_power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


def split_into_frames(
    waveforms: Tensor,
    lengths: Tensor | None,
    frame_length: int,
    hop_length: int,
    context: tuple[int, int] = (0, 0),
) -> Tensor:
    """Return the complete frames of each waveform, and at least one.

    During tracing, surplus frames follow them.

    Args:
        waveforms: (batch, samples). Samples after `lengths` are read as zero.
        lengths: (batch,), or None if there is no padding.
        frame_length: Samples per frame, without the context.
        hop_length: Samples between the starts of consecutive frames.
        context: Samples to add before and after each frame.

    Returns:
        (batch, frames, frame_length + sum(context)).
    """
    sample_count = waveforms.shape[1]
    if lengths is not None:
        waveforms = waveforms.where(create_length_mask(lengths, sample_count), 0)
    if torch.compiler.is_compiling():
        # With two frames or more, the graph needs no guard on a dynamic `sample_count`.
        missing_samples = frame_length + hop_length
    else:
        missing_samples = max(0, frame_length - sample_count)
    if any(context) or missing_samples:
        waveforms = functional.pad(waveforms, (context[0], context[1] + missing_samples))
    return waveforms.unfold(1, frame_length + sum(context), hop_length)
