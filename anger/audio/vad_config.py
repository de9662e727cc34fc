"""The settings of voice activity detection (VAD). docs/speech.md measures each rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from anger.errors import AngerError, check_integer, check_number


def _define_setting(default: float, minimum: float, maximum: float) -> Any:
    return field(default=default, metadata={"limits": (minimum, maximum)})


@dataclass(frozen=True)
class VADConfig:
    """The rules around Silero's network. A frame is 32 ms, and every level is relative.

    Args:
        onset_threshold: Frames above this probability are speech.
        offset_threshold: Frames above this probability start or extend a turn.
        min_speech_frames: The speech frames that a turn, and each window of it, needs.
        pause_frames: The consecutive frames below `offset_threshold` that end a turn.
        lead_frames: The frames before a turn's first that it includes.
        level_frames: The level, which sets the gain, is the highest power of this many frames.
        gain_rise_db: The gain is updated when the level has risen this much.
        gain_fall_db: The gain is updated when the level has fallen this much.
        warm_up_frames: After a gain update, the network restarts on this many earlier frames.
        silence_db: The network does not run while the level is this far below its peak.
        peak_decay_db: The decay of that peak per second.
        tonal_similarity: Audio is tonal, as music is, if its spectral peaks persist more than this.
        tonal_frames: The frames over which that similarity is averaged.
        tonal_onset_threshold: Replaces `onset_threshold` in tonal audio.
        adapt_to_noise: Whether the two `noise_` thresholds apply. They find speech in louder
            noise, but also accept more noise without speech.
        noise_range_db: Audio is noisy if nothing has been this far above its noise floor.
        noise_frames: The noise floor is the lowest power of this many frames.
        noise_onset_threshold: Replaces `onset_threshold` in noisy audio.
        noise_offset_threshold: Replaces `offset_threshold` in noisy audio.
        scream_range_db: Frames within this of the level, and `noise_range_db` above the noise
            floor, are loud.
        scream_frames: If the network rejects this many loud frames of the last twice as many,
            it also runs on the spectrum lowered by an octave.
        scream_delay_frames: That needs a frame above `offset_threshold` at most this long ago.
        scream_threshold: The probability above which that second result counts.
        trim_db: A window's leading and trailing samples this far below its peak are not scored.
    """

    onset_threshold: float = _define_setting(0.5, 0.001, 0.999)
    offset_threshold: float = _define_setting(0.15, 0.001, 0.999)
    min_speech_frames: int = _define_setting(6, 1, 100)
    pause_frames: int = _define_setting(10, 3, 100)
    lead_frames: int = _define_setting(2, 0, 100)
    level_frames: int = _define_setting(20, 1, 1000)
    gain_rise_db: float = _define_setting(5, 0, 200)
    gain_fall_db: float = _define_setting(10, 0, 200)
    warm_up_frames: int = _define_setting(8, 0, 100)
    silence_db: float = _define_setting(50, 1, 200)
    peak_decay_db: float = _define_setting(0.3, 0, 200)
    tonal_similarity: float = _define_setting(0.18, 0, 1)
    tonal_frames: int = _define_setting(16, 1, 1000)
    tonal_onset_threshold: float = _define_setting(0.95, 0, 1)
    adapt_to_noise: bool = False
    noise_range_db: float = _define_setting(16, 0, 200)
    noise_frames: int = _define_setting(48, 1, 1000)
    noise_onset_threshold: float = _define_setting(0.04, 0.001, 0.999)
    noise_offset_threshold: float = _define_setting(0.02, 0.001, 0.999)
    scream_range_db: float = _define_setting(15, 0, 200)
    scream_frames: int = _define_setting(4, 1, 100)
    scream_delay_frames: int = _define_setting(16, 1, 1000)
    scream_threshold: float = _define_setting(0.7, 0, 1)
    trim_db: float = _define_setting(32, 1, 200)

    def __post_init__(self) -> None:
        if not isinstance(self.adapt_to_noise, bool):
            raise AngerError(
                f"detector.vad.adapt_to_noise must be true or false, not {self.adapt_to_noise!r}"
            )
        for setting in (setting for setting in fields(self) if setting.metadata):
            check_value = check_integer if setting.type is int else check_number
            value = getattr(self, setting.name)
            check_value(f"detector.vad.{setting.name}", value, *setting.metadata["limits"])
            # 20 and 20.0 must give the same feature cache key.
            object.__setattr__(self, setting.name, value if setting.type is int else float(value))
        for lower, upper in [
            ("offset_threshold", "onset_threshold"),
            ("noise_offset_threshold", "noise_onset_threshold"),
            ("lead_frames", "pause_frames"),
        ]:
            if getattr(self, lower) > getattr(self, upper):
                raise AngerError(
                    f"detector.vad.{lower}={getattr(self, lower)} must not exceed "
                    f"detector.vad.{upper}={getattr(self, upper)}"
                )

    @classmethod
    def parse_values(cls, values: Mapping[str, Any]) -> Self:
        """Return the config with `values`, raising an `AngerError` for an unknown key."""
        if unknown := values.keys() - {setting.name for setting in fields(cls)}:
            raise AngerError(f"unknown key detector.vad.{min(unknown)}; --help lists the keys")
        return cls(**values)


DEFAULT_VAD_CONFIG = VADConfig()
