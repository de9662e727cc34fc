"""Write three stereo calls with the demo corpus's voices. The caller is on channel 1.

python examples/demo_calls.py calls/
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile

from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.simulation.band import TELEPHONE_SAMPLE_RATE, apply_telephone_band
from anger.simulation.calls import assemble_call

CALLS = {
    "billing.wav": ["neutral"] * 3 + ["anger"] * 4 + ["neutral"] * 2,
    "delivery.wav": ["neutral"] * 5 + ["anger"] + ["neutral"] * 2,
    "opening-hours.wav": ["neutral", "sadness"] * 3,
}


def create_demo_call(emotions: Sequence[str], seed: int = 0) -> tuple[np.ndarray, list]:
    """Synthesise a call in which a neutral agent answers one caller turn per item of `emotions`.

    Returns:
        Samples (2, samples) at 8 kHz, and the (start, end) of each turn in seconds.
    """
    rng, corpus = np.random.default_rng(seed), create_demo_corpus()
    caller, agent = rng.permutation(sorted({u.speaker for u in corpus}))[:2]

    def sample_utterance(speaker: str, emotion: str) -> np.ndarray:
        candidates = [u for u in corpus if (u.speaker, u.emotion) == (speaker, emotion)]
        return apply_telephone_band(*read_utterance(candidates[rng.integers(len(candidates))]))

    turns = []
    for emotion in emotions:
        turns += [(1, sample_utterance(caller, emotion)), (2, sample_utterance(agent, "neutral"))]
    return assemble_call(turns, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write three synthetic calls.")
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    for seed, (name, emotions) in enumerate(CALLS.items()):
        if not (output_directory / name).exists():
            soundfile.write(
                output_directory / name,
                create_demo_call(emotions, seed)[0].T,
                TELEPHONE_SAMPLE_RATE,
            )
