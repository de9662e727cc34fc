import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file
from torch.nn.functional import gelu, pad

from anger.features.whisper import model
from anger.features.whisper.frontend import WhisperFrontEnd
from anger.features.whisper.model import WhisperEncoder
from anger.features.whisper.spectrogram import LogMelSpectrogram
from tests.features.whisper.checkpoint import DEPTH, RATE, generate_noise

HOP_LENGTH = 320


def compute_log_mel(waveform, rate=RATE):
    frame_counts = torch.tensor([len(waveform) * 50 // rate])
    return LogMelSpectrogram(rate, 80)(waveform[None], frame_counts)


@pytest.fixture
def tensors(model_directory):
    return load_file(model_directory / "model.safetensors")


def compute_units(tensors, log_mel, depth=DEPTH):
    encoder = WhisperEncoder(tensors, range(1, depth + 1), RATE, "float32")
    return encoder(log_mel, torch.tensor([log_mel.shape[1] // 2]))


def compute_reference_units(reference, log_mel):
    """Run transformers' whole forward pass on 30 s of `log_mel`, recording the units."""
    units = []
    hooks = [
        layer.fc1.register_forward_hook(lambda _, __, output: units.append(gelu(output)))
        for layer in reference.layers
    ]
    reference(log_mel.mT)
    for hook in hooks:
        hook.remove()
    return units


def assert_full_input_matches_reference(tensors, reference, waveform, monkeypatch):
    """Compare on 30 s of input, with a negligible weight on the stored silence."""
    monkeypatch.setattr(model, "_PADDING_FRAME_COUNT", 1e-30)
    log_mel = compute_log_mel(pad(waveform, (0, 30 * RATE - len(waveform))))
    expected = compute_reference_units(reference, log_mel)
    actual = compute_units(tensors, log_mel, len(reference.layers))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_encoder_matches_transformers(reference_encoder, tensors, monkeypatch):
    waveform = generate_noise(3 * RATE)
    assert_full_input_matches_reference(tensors, reference_encoder, waveform, monkeypatch)


def test_encoder_matches_transformers_with_pretrained_weights(real_data, monkeypatch):
    from transformers.models.whisper import modeling_whisper

    tensors = WhisperFrontEnd().read_weights()
    config = modeling_whisper.WhisperConfig(
        d_model=768, encoder_layers=7, encoder_attention_heads=12, encoder_ffn_dim=3072
    )
    with torch.device("meta"):
        reference = modeling_whisper.WhisperEncoder(config)
    reference.layer_norm = torch.nn.Identity()  # it follows the last layer's units
    state = {name.removeprefix("model.encoder."): tensor for name, tensor in tensors.items()}
    reference.load_state_dict(state, assign=True)
    reference.requires_grad_(False).eval()
    samples, _ = soundfile.read(real_data / "emodb/wav/03a01Wa.wav", dtype="float32")
    assert_full_input_matches_reference(tensors, reference, torch.tensor(samples), monkeypatch)


def test_stored_silence_matches_masked_attention(reference_encoder, tensors, monkeypatch):
    # With all 1,200 silent frames stored, the logit bias is 0.
    monkeypatch.setattr(model, "_PADDING_FRAME_COUNT", 1200)
    monkeypatch.setattr(model, "_SILENT_FRAME_COUNT", 1200)
    frame_count = 48
    log_mel = compute_log_mel(generate_noise(frame_count * HOP_LENGTH))

    def embed_frames(frames):
        return gelu(reference_encoder.conv2(gelu(reference_encoder.conv1(frames.T)))).T

    positions = reference_encoder.embed_positions.weight
    speech = embed_frames(log_mel[0]) + positions[:frame_count]
    silence = embed_frames(torch.full((10, 80), -0.75))[2] + positions[300:]
    hidden = torch.cat([speech, silence])[None]
    attention_bias = torch.zeros(1, 1, hidden.shape[1], hidden.shape[1])
    attention_bias[..., frame_count:, :frame_count] = -torch.inf
    expected = []

    def record_units(_, __, output):
        expected.append(gelu(output[:, :frame_count]))

    for layer in reference_encoder.layers:
        with layer.fc1.register_forward_hook(record_units):
            hidden = layer(hidden, attention_bias)
    actual = compute_units(tensors, log_mel)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_sampled_silence_approximates_complete_silence(tensors, monkeypatch):
    log_mel = compute_log_mel(generate_noise(RATE))
    sampled = compute_units(tensors, log_mel)[-1]
    monkeypatch.setattr(model, "_SILENT_FRAME_COUNT", 1200)
    complete = compute_units(tensors, log_mel)[-1]
    monkeypatch.setattr(model, "_PADDING_FRAME_COUNT", 64)
    unweighted = compute_units(tensors, log_mel)[-1]
    assert (sampled - complete).norm() < 0.25 * (unweighted - complete).norm()


def test_log_mel_spectrogram_matches_transformers():
    from transformers import WhisperFeatureExtractor

    waveform = generate_noise(RATE) * torch.linspace(0, 1, RATE) ** 6
    expected = WhisperFeatureExtractor()(waveform.numpy(), sampling_rate=RATE, max_length=RATE)
    np.testing.assert_allclose(compute_log_mel(waveform).mT, expected.input_features, atol=1e-3)


def test_log_mel_spectrogram_of_telephone_band_is_independent_of_sample_rate():
    def synthesise_harmonics(rate):
        phases = 2 * torch.pi * torch.arange(rate, dtype=torch.float64)[:, None] / rate
        return 0.01 * (phases * torch.arange(300, 3400, 130)).sin().sum(1).float()

    narrowband, wideband = (compute_log_mel(synthesise_harmonics(r), r) for r in (8000, 16_000))
    assert narrowband[:, 2:-2].numpy() == pytest.approx(wideband[:, 2:-2].numpy(), abs=0.02)
