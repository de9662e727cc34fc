"""Build the 8 kHz recordings on which `benchmarks.speech` measures the VAD."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from anger.audio.decode import read_audio
from anger.audio.resample import resample
from anger.audio.silero import VAD_SAMPLE_RATE
from anger.audio.spans import Span
from anger.simulation.augment import Augmenter
from anger.simulation.channel import Condition
from anger.simulation.line_sounds import LINE_SOUNDS, generate_line_noise
from anger.simulation.noise import mix_at_snr
from recipes.corpora import list_test_actors
from recipes.study import read_csv

MUSIC_DIRECTORY = Path("/usr/share/asterisk/moh")  # Debian's asterisk-moh-opsound-wav
TEST_MUSIC = ("macroform-the_simplicity", "reno_project-system")
TRAINING_MUSIC = ("macroform-cold_day", "macroform-robot_dity", "manolo_camp-morning_coffee")

_UTTERANCES_PER_CLASS = 48
_CALL_COUNT = 8
_SHOUT_RMS = 0.15


class SpeechData:
    """Recordings from the training corpora, or from data that chose no setting.

    Attributes:
        screams: High-intensity anger, clean and through GSM.
        angry: Angry utterances; `calm` are neutral or sad ones.
        noisy: By SNR in dB, `angry + calm` in noise and through GSM.
        over_music: `angry + calm`, 10 dB above hold music.
        soft_turns: Recordings of `append_soft_turn`, each with the span of its soft turn.
        calls: Stereo calls (2, samples), each with the annotated spans of both channels.
        sounds: Everyday sounds; `music` and `line_sounds` have no speech either.
    """

    def __init__(self, directory: Path, is_test: bool) -> None:
        self._directory, self._is_test, self._rng = directory, is_test, np.random.default_rng(0)
        corpora = ("ravdess", "nemo") if is_test else ("emodb", "cremad", "banglaser", "resd")
        self.angry = self._draw_utterances(corpora, ("anger",))
        self.calm = self._draw_utterances(corpora, ("neutral", "sadness"))
        self.screams = self._read_screams()
        self.screams += map(apply_gsm, self.screams[:])
        speech = self.angry + self.calm
        self.noisy = {snr: [self._add_noise(clip, snr) for clip in speech] for snr in (0, -10)}
        self.music = read_music(TEST_MUSIC if is_test else TRAINING_MUSIC)
        self.over_music = [
            mix_at_snr(clip, np.resize(music, len(clip)), VAD_SAMPLE_RATE, 10)
            for clip, music in zip(speech, self.music * 2, strict=False)
        ]
        self.music += map(apply_gsm, self.music[:])
        self.soft_turns = [
            append_soft_turn(*pair, self._rng) for pair in zip(self.angry, self.calm, strict=True)
        ]
        self.calls = self._read_calls()
        pattern = "3-*" if is_test else "[12]-*"
        self.sounds = _read_clips(sorted((directory / "esc10" / "audio").glob(pattern)))
        self.line_sounds = [sound(5, self._rng) for sound in [*LINE_SOUNDS.values()] * 20]

    def _list_paths(self, corpus: str, emotions: tuple[str, ...]) -> list[Path]:
        rows = read_csv(self._directory / corpus / "manifest.csv")
        if corpus == "cremad":
            test_actors = list_test_actors(rows)
            rows = [row for row in rows if (row["speaker"] in test_actors) == self._is_test]
        return [self._directory / corpus / r["path"] for r in rows if r["emotion"] in emotions]

    def _draw_utterances(
        self, corpora: tuple[str, ...], emotions: tuple[str, ...]
    ) -> list[np.ndarray]:
        count, clips = _UTTERANCES_PER_CLASS // len(corpora), []
        for corpus in corpora:
            clips += _read_clips(self._rng.permutation(self._list_paths(corpus, emotions))[:count])
        return [clip[: 6 * VAD_SAMPLE_RATE] for clip in clips]

    def _read_screams(self) -> list[np.ndarray]:
        paths = [path for path in self._list_paths("cremad", ("anger",)) if "_HI" in path.name]
        if self._is_test:  # the fourth field of a RAVDESS name is the intensity
            ravdess = self._list_paths("ravdess", ("anger",))
            paths += [path for path in ravdess if path.name.split("-")[3] == "02"]
        return _read_clips(paths)

    def _add_noise(self, clip: np.ndarray, snr: float) -> np.ndarray:
        if self._is_test:
            noise = self._directory / "noisex" / f"{self._rng.choice(['factory1', 'babble'])}.wav"
            condition = Condition("noisy", "gsm", str(noise), snr)
            return condition.apply(clip, VAD_SAMPLE_RATE, self._rng)[0]
        others = dict.fromkeys(["crop", "speed", "reverb", "colour", "gain", "packet_loss"], 0)
        augmenter = Augmenter(noise=1, snr_db=(snr, snr), telephone=1, codecs=("gsm",), **others)

        def draw_utterance() -> tuple[np.ndarray, int]:
            return self.calm[self._rng.integers(len(self.calm))], VAD_SAMPLE_RATE

        return augmenter.apply(clip, VAD_SAMPLE_RATE, self._rng, draw_utterance)[0]

    def _read_calls(self) -> list[tuple[np.ndarray, list[list[Span]]]]:
        turns: dict[str, list[list[Span]]] = {}
        for row in read_csv(self._directory / "harper" / "manifest.csv"):
            if (row["split"] == "test") == self._is_test:
                span = Span(*(round(float(row[key]) * VAD_SAMPLE_RATE) for key in ("start", "end")))
                turns.setdefault(row["path"], [[], []])[int(row["channel"]) - 1].append(span)
        calls = []
        for path in self._rng.permutation(sorted(turns))[:_CALL_COUNT]:
            channels, rate = read_audio(self._directory / "harper" / path)
            samples = np.stack([resample(channel, rate, VAD_SAMPLE_RATE) for channel in channels])
            calls.append((samples, turns[path]))
        return calls


def append_soft_turn(
    shout: np.ndarray, speech: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, Span]:
    """Return `shout`, a pause of 1 s and `speech` 40 dB lower, and the span of `speech`.

    Line noise is 20 dB below `speech`, and the samples are rounded to 16 bits.
    """
    shout, speech = (_crop_to_loud_samples(clip) for clip in (shout, speech))
    pause = np.zeros(VAD_SAMPLE_RATE)
    start = 2 * len(pause) + len(shout)
    turns = [pause, shout / shout.std(), pause, 0.01 * speech / speech.std(), pause]
    samples = np.concatenate(turns)
    samples += 0.01 * generate_line_noise(len(samples) / VAD_SAMPLE_RATE, rng)
    samples = np.rint(_SHOUT_RMS * 2**15 * samples) / 2**15
    return samples.astype(np.float32), Span(start, start + len(speech))


def read_music(names: Iterable[str]) -> list[np.ndarray]:
    """Return the tracks in clips of 10 s."""
    length = 10 * VAD_SAMPLE_RATE
    tracks = _read_clips(MUSIC_DIRECTORY / f"{name}.wav" for name in names)
    return [x[end - length : end] for x in tracks for end in range(length, len(x), length)]


def apply_gsm(clip: np.ndarray) -> np.ndarray:
    """Apply the telephone band and GSM 06.10."""
    return Condition("telephone", "gsm").apply(clip, VAD_SAMPLE_RATE, np.random.default_rng(0))[0]


def _read_clips(paths: Iterable[Path]) -> list[np.ndarray]:
    return [resample(audio[0], rate, VAD_SAMPLE_RATE) for audio, rate in map(read_audio, paths)]


def _crop_to_loud_samples(clip: np.ndarray) -> np.ndarray:
    loud = np.flatnonzero(np.abs(clip) > 0.1 * np.abs(clip).max())
    return clip[loud[0] : loud[-1]]
