"""Export the 8 kHz weights of Silero VAD, and reference outputs of its ONNX model for the tests.

pip install onnx onnxruntime
pip download --no-deps silero-vad==6.3
python -m recipes.export_silero silero_vad-6.3-py3-none-any.whl
"""

import argparse
import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import save

from anger.audio.silero import CONTEXT_SAMPLES, FRAME_SAMPLES, VAD_SAMPLE_RATE, WEIGHTS_PATH
from tests.audio.silero_reference import REFERENCE_PATH, generate_reference_signal


def extract_weights(model: bytes) -> dict[str, np.ndarray]:
    """Return the initialisers of the ONNX `model`'s 8 kHz branch."""
    return {
        tensor.name.removeprefix("8k/"): onnx.numpy_helper.to_array(tensor)
        for node in onnx.load_from_string(model).graph.node
        for attribute in node.attribute
        for tensor in attribute.g.initializer
        if tensor.name.startswith("8k/") and not tensor.name.startswith("8k//")
    }


def compute_probabilities(model: bytes, samples: np.ndarray) -> list[float]:
    """Run the ONNX `model` frame by frame on (samples,), as Silero's own wrapper does."""
    session = onnxruntime.InferenceSession(model)
    state, frame = np.zeros((2, 1, 128), np.float32), np.zeros(CONTEXT_SAMPLES, np.float32)
    probabilities = []
    for new_samples in samples.reshape(-1, FRAME_SAMPLES):
        frame = np.concatenate([frame[-CONTEXT_SAMPLES:], new_samples])
        inputs = {"input": frame[None], "state": state, "sr": np.array(VAD_SAMPLE_RATE)}
        probability, state = session.run(None, inputs)
        probabilities.append(round(probability.item(), 6))
    return probabilities


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    with zipfile.ZipFile(wheel) as archive:
        model = archive.read("silero_vad/data/silero_vad.onnx")
    WEIGHTS_PATH.write_bytes(save(extract_weights(model), metadata={"source": wheel.name}))
    probabilities = compute_probabilities(model, generate_reference_signal())
    reference = {"source": wheel.name, "probabilities": probabilities}
    REFERENCE_PATH.write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
