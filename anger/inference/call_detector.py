"""The public detection API."""

import os
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from anger.audio.decode import MAX_CHANNELS, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, read_blocks
from anger.audio.preprocess import check_minimum_sample_rate
from anger.audio.samples import convert_to_float32
from anger.errors import AngerError, check_integer
from anger.inference.recording import Blocks, detect_recording
from anger.inference.results import Result
from anger.inference.stream import Stream
from anger.models import serialization
from anger.models.detector import Detector

_BLOCK_SAMPLES = 2**16


class CallDetector:
    """Detects angry turns in calls. Any number of calls and threads can share one instance.

    Args:
        model: A trained utterance-level detector.
    """

    def __init__(self, model: Detector) -> None:
        self.model = model

    @property
    def threshold(self) -> float:
        """Turns and channels with a higher score are flagged as `angry`."""
        return float(self.model.threshold)

    def detect(
        self,
        audio: str | os.PathLike | np.ndarray | Tensor,
        sample_rate: int | None = None,
        channel: int | None = None,
        speaker: int | None = None,
    ) -> Result:
        """Score the turns and channels of a recording.

        Args:
            audio: A file path, or samples of shape (samples,), (channels, samples) or
                (samples, channels), as floats in [-1, 1] or int16.
            sample_rate: Sample rate in Hz. Required for samples, and not allowed for a file.
            channel: The channel to score, starting at 1. By default each is scored separately.
            speaker: The person to score where one channel holds two: 1 or 2, in order of first
                speech. By default each is scored separately.

        Raises:
            AngerError: If the audio cannot be decoded, an argument is invalid, or `channel`
                holds two people with different verdicts and `speaker` is not given.
        """
        if channel is not None:
            channel = _convert_integer("channel", channel, 1, MAX_CHANNELS)
        if speaker is not None:
            speaker = _convert_integer("speaker", speaker, 1, 2)
        if isinstance(audio, str | os.PathLike):
            if sample_rate is not None:
                raise AngerError(f"sample_rate={sample_rate} applies to samples, not to a file")
            blocks: Blocks = read_blocks(Path(audio))
            return detect_recording(self.model, blocks, os.fspath(audio), channel, speaker)
        blocks = _split_into_blocks(audio, _convert_sample_rate(sample_rate))
        return detect_recording(self.model, blocks, None, channel, speaker)

    def stream(self, sample_rate: int = 8000, encoding: str | None = None) -> Stream:
        """Create a stream for one channel of a live call.

        Args:
            sample_rate: Sample rate of the packets in Hz.
            encoding: `ulaw`, `alaw` or `s16le` if packets are bytes. By default they are arrays.
        """
        sample_rate = _convert_sample_rate(sample_rate)
        check_minimum_sample_rate("the stream", sample_rate, self.model.lowest_sample_rate)
        return Stream(self.model, sample_rate, encoding)


def load(model: str | Path = "accurate", device: str | torch.device | None = None) -> CallDetector:
    """Load a detector and the pretrained weights that it needs.

    Args:
        model: `accurate`, `compact`, or the path of a model file.
        device: A CPU or CUDA device. The default is CUDA if it is available.

    Raises:
        AngerError: If the model, its pretrained weights or the device is unavailable.
    """
    detector = serialization.load_model(model, _resolve_device(device))
    for branch in detector.branches:
        # Load eagerly, so that a slow or failed download cannot affect a live call.
        if branch.weight:
            branch.frontend.load_weights()
    return CallDetector(detector)


def _resolve_device(device: str | torch.device | None) -> torch.device:
    if device in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        reason = ", because it lacks float64" if str(device).startswith("mps") else ""
        raise AngerError(f"device {str(device)!r} is not supported{reason}; use cpu or cuda")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # the type depends on the torch build
        raise AngerError(f"device {device!r} is not available; use cpu") from error


def _convert_sample_rate(sample_rate: int | None) -> int:
    return _convert_integer("sample_rate", sample_rate, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE)


def _convert_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    """Check the range of a Python or numpy integer, and return it as an int."""
    check_integer(name, int(value) if isinstance(value, Integral) else value, minimum, maximum)
    return int(value)  # type: ignore[call-overload]


def _split_into_blocks(samples: np.ndarray | Tensor, sample_rate: int) -> Blocks:
    array = convert_to_float32(samples)
    channels = np.atleast_2d(array)
    if array.ndim == 2 and 0 < array.shape[1] < array.shape[0]:
        channels = array.T
    if array.ndim not in (1, 2) or not 1 <= len(channels) <= MAX_CHANNELS:
        raise AngerError(f"samples must be (samples,) or (channels, samples), not {array.shape}")
    for start in range(0, max(channels.shape[1], 1), _BLOCK_SAMPLES):
        yield channels[:, start : start + _BLOCK_SAMPLES], sample_rate
