"""A small Whisper encoder with random weights, built by the transformers library."""

import torch
from safetensors.torch import save_file

from anger.features.whisper.frontend import WhisperFrontEnd

WIDTH, DEPTH, RATE = 128, 3, 16_000


def create_reference_encoder():
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    config = WhisperConfig(
        d_model=WIDTH, encoder_layers=DEPTH, encoder_attention_heads=2, encoder_ffn_dim=4 * WIDTH
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        encoder = WhisperEncoder(config).requires_grad_(False).eval()
        for parameter in [*encoder.layers.parameters(), encoder.conv1.weight, encoder.conv2.weight]:
            parameter += 0.05 * torch.randn_like(parameter)
    # Slowly varying positions, so that a sample of them represents all.
    positions = torch.arange(1500)[:, None] * torch.linspace(0, 0.05, WIDTH)
    encoder.embed_positions.weight.copy_(0.1 * positions.cos())
    return encoder


def write_checkpoint(encoder, directory):
    tensors = {f"model.encoder.{name}": tensor for name, tensor in encoder.state_dict().items()}
    save_file(tensors, directory / "model.safetensors")
    return directory


def create_frontend(model, **settings):
    return WhisperFrontEnd(**{"model": str(model), "layers": [1, 3], "width": WIDTH} | settings)


def generate_noise(*shape):
    return 0.1 * torch.randn(*shape, generator=torch.Generator().manual_seed(1))
