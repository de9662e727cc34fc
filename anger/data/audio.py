"""Read the samples of an utterance."""

import numpy as np

from anger.audio.decode import AudioInfo, check_segment_length, read_audio
from anger.audio.samples import are_channels_identical, check_channel
from anger.data.utterance import Utterance
from anger.errors import AngerError


def read_utterance(utterance: Utterance) -> tuple[np.ndarray, int]:
    """Return the float32 (samples,) of the utterance's segment and channel, and the sample rate.

    Channels are never mixed, because each may contain a different speaker. If `utterance.channel`
    is None, all channels must be copies of the first.
    """
    channels, rate = read_audio(utterance.path, utterance.start, utterance.end)
    seconds = channels.shape[1] / rate
    check_segment_length(utterance.path, seconds, AudioInfo(rate, len(channels), seconds))
    if utterance.channel is not None:
        check_channel(utterance.path, utterance.channel, len(channels))
    elif not all(are_channels_identical(channels[0], other) for other in channels[1:]):
        raise AngerError(
            f"{utterance.path}: its {len(channels)} channels differ; add a `channel` column "
            "to the manifest that selects one (counted from 1)"
        )
    selected = channels[(utterance.channel or 1) - 1]
    # A view would keep the other channels in memory.
    return selected.copy() if len(channels) > 1 else selected, rate
