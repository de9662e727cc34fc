"""A back end of your own: a small network that trains by gradient.

anger train plugins=[attention] backend=attention backend.units=32 output_dir=outputs/attention
anger detect call.wav --plugin attention --model outputs/attention/model.safetensors
"""

import torch
from torch import Tensor, nn

import anger


@anger.register_backend("attention")
class AttentivePooling(anger.BackEnd):
    """Embeds each frame, and classifies an attention-weighted mean of the embeddings."""

    def __init__(self, features: int, classes: int | None = None, units: int = 64) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.BatchNorm1d(features), nn.Linear(features, units), nn.ReLU())
        self.attend = nn.Linear(units, 1, bias=False)
        self.classify = nn.Sequential(nn.Dropout(0.1), nn.Linear(units, classes or 1))

    def forward(self, frames: Tensor, frame_counts: Tensor) -> Tensor:
        """Map concatenated utterances `(frames, features)` to `(batch,)` or `(batch, classes)`."""
        utterances = self.embed(frames).split(frame_counts.tolist())
        pooled = torch.cat([self.attend(x).softmax(0).T @ x for x in utterances])
        return self.classify(pooled).squeeze(1)
