"""Agreement of `Prosody`'s pitch, intensity and formant contours with Praat's.

Run as `python -m benchmarks.prosody EMODB_DIR`.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import parselmouth
import soundfile
import torch
from scipy.signal import resample_poly

from anger.features.prosody.formants import FORMANT_BANDS, FORMANT_COUNT, estimate_formants
from anger.features.prosody.frames import FRAME_RATE, Frames
from anger.features.prosody.pitch import MAX_PITCH_HZ, MIN_PITCH_HZ, estimate_pitch_and_intensity


def compute_praat_contours(
    samples: np.ndarray, sample_rate: int
) -> tuple[parselmouth.Pitch, parselmouth.Intensity, parselmouth.Formant]:
    """Return Praat's contours, with `Prosody`'s frame rate, pitch range and formant band."""
    sound = parselmouth.Sound(samples.astype(np.float64), sample_rate)
    step = 1 / FRAME_RATE
    max_hz, resonance_count = FORMANT_BANDS[sample_rate]
    return (
        sound.to_pitch(step, MIN_PITCH_HZ, MAX_PITCH_HZ),
        sound.to_intensity(MIN_PITCH_HZ, step),
        sound.to_formant_burg(step, resonance_count, max_hz),
    )


def compute_paired_contours(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return (2, 6, frames): `Prosody`'s and Praat's F0, intensity and F1 to F4, or NaN."""
    frames = Frames(torch.from_numpy(samples)[None], torch.tensor([len(samples)]), sample_rate)
    f0, intensity = estimate_pitch_and_intensity(frames)
    frequencies, _ = estimate_formants(frames.compute_power_spectra(frames.centres), sample_rate)
    actual = torch.cat([f0.where(f0 > 0, torch.nan), intensity, frequencies.T])

    pitch, level, formant = compute_praat_contours(samples, sample_rate)
    times = (np.arange(f0.shape[1]) + 0.5) / FRAME_RATE
    reference = [
        [pitch.get_value_at_time(time) for time in times],
        [level.get_value(time) for time in times],
        *([formant.get_value_at_time(n + 1, time) for time in times] for n in range(FORMANT_COUNT)),
    ]
    return np.stack([actual.numpy(), np.array(reference)])


def measure_agreement(paths: Iterable[Path], sample_rate: int) -> dict[str, float]:
    """Return metrics by name. All but voicing use the frames that are voiced in both analyses."""
    pairs = []
    for path in paths:
        samples, original_rate = soundfile.read(path, dtype="float32")
        pairs.append(
            compute_paired_contours(resample_poly(samples, sample_rate, original_rate), sample_rate)
        )
    contours = np.concatenate(pairs, 2)
    voiced = np.isfinite(contours[:, 0])
    actual, reference = contours[:, :, voiced.all(0)]
    percent = 100 * np.abs(actual / reference - 1)
    return {
        "same voicing decision, % of frames": 100 * np.mean(voiced[0] == voiced[1]),
        "pitch within 5%, % of frames": 100 * np.mean(percent[0] <= 5),
        "intensity, median difference in dB": np.nanmedian(np.abs(actual[1] - reference[1])),
        **{
            f"F{number}, median difference in %": np.nanmedian(differences)
            for number, differences in enumerate(percent[2:], 1)
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare Prosody's contours with Praat's.")
    parser.add_argument(
        "emodb", type=Path, help="a directory with EmoDB's WAV files in or below it"
    )
    directory = parser.parse_args().emodb
    paths = sorted(directory.rglob("*.wav"))
    if not paths:
        parser.error(f"no WAV files in {directory}")
    for sample_rate in FORMANT_BANDS:
        print(f"{len(paths)} files at {sample_rate} Hz")
        for name, value in measure_agreement(paths, sample_rate).items():
            print(f"  {name:<36}{value:6.2f}")


if __name__ == "__main__":
    main()
