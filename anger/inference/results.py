"""Detection results. Times are in seconds, and channel and speaker numbers start at 1."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from anger.data.labels import DEFAULT_TARGET
from anger.errors import AngerError
from anger.inference.aggregation import compute_channel_score
from anger.models.detector import Detector

if TYPE_CHECKING:
    from pydantic import TypeAdapter

SCORE_DECIMALS = 4


@dataclass(frozen=True, slots=True)
class Turn:
    """A segment of one person's speech between two pauses.

    Attributes:
        channel: Channel number.
        start: Start time in seconds.
        end: End time in seconds.
        score: Calibrated log-likelihood ratio.
        angry: Whether `score` exceeds the model's threshold.
        speaker: 1 or 2, in order of first speech, if the channel holds two people; else None.
        label: The most probable class, if the model is multi-class; else None.
    """

    channel: int
    start: float
    end: float
    score: float
    angry: bool
    speaker: int | None = None
    label: str | None = None

    @property
    def seconds(self) -> float:
        """Duration of the turn."""
        return self.end - self.start

    def to_dict(self) -> dict[str, Any]:
        """Return the turn as a JSON object."""
        return asdict(self, dict_factory=_omit_unused_fields)


@dataclass(frozen=True, slots=True)
class Channel:
    """The aggregate of one channel's turns.

    Attributes:
        channel: Channel number.
        score: Aggregated score, or None without speech. With two speakers, the higher of theirs.
        angry: Whether `score` exceeds the model's threshold.
    """

    channel: int
    score: float | None
    angry: bool


@dataclass(frozen=True, slots=True)
class Speaker:
    """The aggregate of one speaker's turns, in a channel that holds two people.

    Attributes:
        speaker: Speaker number.
        score: Aggregated score.
        angry: Whether `score` exceeds the model's threshold.
    """

    speaker: int
    score: float
    angry: bool


@dataclass(frozen=True, slots=True)
class Alert:
    """The moment at which a live call's verdict first became `angry`.

    Attributes:
        time: Seconds of audio that the stream had processed.
        score: The call's score at that time.
    """

    time: float
    score: float


@dataclass(frozen=True)
class Result:
    """The result for one call.

    Attributes:
        path: The audio file, or None for an array or a stream.
        status: `ok`, `no_speech` or `error`.
        score: Maximum channel score, or None if there is no speech.
        angry: Whether any channel's score exceeds the model's threshold.
        speech_seconds: Total duration of the turns.
        channels: One entry per scored channel.
        turns: Turns of all channels, ordered by start time.
        message: The error message, if `status` is `error`.
        target: The model's target class, to which all `angry` fields refer.
        speakers: One entry per scored speaker, if the only channel holds two people.
        label: With a multi-class model, `find_main_label` of the turns behind `score`.
    """

    path: str | None
    status: Literal["ok", "no_speech", "error"]
    score: float | None = None
    angry: bool = False
    speech_seconds: float = 0.0
    channels: list[Channel] = field(default_factory=list)
    speakers: list[Speaker] = field(default_factory=list, kw_only=True)
    turns: list[Turn] = field(default_factory=list)
    message: str | None = None
    target: str = DEFAULT_TARGET
    label: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `anger detect --format jsonl` prints."""
        return asdict(self, dict_factory=_omit_unused_fields)

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "Result":
        """Read the output of `to_dict`, ignoring unknown keys; raise `AngerError` if malformed."""
        from pydantic import ValidationError

        try:
            return _get_result_adapter().validate_python(fields)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"])) or "the value"
            raise AngerError(f"not a detection result: {key}: {first['msg']}") from error

    def get_turns(self, channel: int, speaker: int | None = None) -> list[Turn]:
        """Return the turns of a channel, or of one speaker in it."""
        return [t for t in self.turns if t.channel == channel and speaker in (None, t.speaker)]


def build_result(
    path: str | None, turns_by_channel: Mapping[int, Sequence[Turn]], model: Detector
) -> Result:
    """Aggregate the turns of each channel and speaker, and compare with `model.threshold`."""
    threshold, channels, speakers = float(model.threshold), [], []
    sources: list[tuple[float, list[Turn]]] = []  # the score and turns of each channel or speaker
    for number, turns in sorted(turns_by_channel.items()):
        scores = []
        for speaker in (None, 1, 2):
            if own_turns := [turn for turn in turns if turn.speaker == speaker]:
                scores.append(score := aggregate_turns(own_turns))
                sources.append((score, own_turns))
                if speaker:
                    speakers.append(Speaker(speaker, score, score > threshold))
        is_flagged = any(score > threshold for score in scores)
        channels.append(Channel(number, max(scores, default=None), is_flagged))
    top_score, top_turns = max(sources, key=lambda source: source[0], default=(None, []))
    turns = [turn for channel_turns in turns_by_channel.values() for turn in channel_turns]
    return Result(
        path=path,
        status="ok" if turns else "no_speech",
        score=top_score,
        angry=any(channel.angry for channel in channels),
        speech_seconds=round(sum((turn.seconds for turn in turns), 0.0), 3),
        channels=channels,
        speakers=speakers,
        turns=sorted(turns, key=lambda turn: (turn.start, turn.channel)),
        target=model.target_name,
        label=find_main_label(top_turns),
    )


def aggregate_turns(turns: Sequence[Turn]) -> float:
    """Return the rounded `compute_channel_score` of one person's turns, of which there are some."""
    score = compute_channel_score([turn.seconds for turn in turns], [turn.score for turn in turns])
    return round(score, SCORE_DECIMALS)


def find_main_label(turns: Sequence[Turn]) -> str | None:
    """Return the `label` that has the most speech in `turns`, or None if they have none."""
    seconds: dict[str | None, float] = defaultdict(float)
    for turn in turns:
        seconds[turn.label] += turn.seconds
    return max(seconds, key=seconds.__getitem__, default=None)


def _omit_unused_fields(items: list[tuple[str, Any]]) -> dict[str, Any]:
    unused = [("message", None), ("target", DEFAULT_TARGET), ("label", None)]
    return dict(item for item in items if item not in unused)


@cache
def _get_result_adapter() -> "TypeAdapter[Result]":
    from pydantic import TypeAdapter

    return TypeAdapter(Result)
