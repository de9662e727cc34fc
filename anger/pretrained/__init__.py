"""Weights that ship in the package."""

from pathlib import Path

PRETRAINED_DIRECTORY = Path(__file__).parent
MODEL_FILE_NAME = "model.safetensors"
SHIPPED_MODELS = ("accurate", "compact")


def locate_model(model: str | Path) -> Path:
    """Return the file of a shipped model's name or of a model directory, or `model` as a path."""
    if model in SHIPPED_MODELS:
        return PRETRAINED_DIRECTORY / f"{model}.safetensors"
    path = Path(model).expanduser()
    return path / MODEL_FILE_NAME if path.is_dir() else path
