import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import soundfile
import torch

from anger.audio.preprocess import preprocess_waveform
from anger.errors import AngerError
from anger.features.frontend import extract_features
from anger.features.whisper import frontend as frontend_module
from anger.features.whisper.frontend import WhisperFrontEnd
from anger.models.serialization import load_model
from anger.torch_private import has_int8_kernel
from tests.features.whisper.checkpoint import (
    RATE,
    create_frontend,
    generate_noise,
    write_checkpoint,
)
from tests.processes import use_thread_count


def test_features_are_log_deviations_of_selected_layers(model_directory):
    frontend, waveforms = (
        create_frontend(model_directory, precision="float32"),
        generate_noise(1, 15_360),
    )
    actual, frame_counts = frontend(waveforms), torch.tensor([48])
    log_mel = frontend.encoder.spectrogram(waveforms, frame_counts)
    first, third = frontend.encoder(log_mel, frame_counts)
    expected = (torch.cat([first, third], 2).std(1, correction=0, keepdim=True) + 0.01).log()
    torch.testing.assert_close(actual, expected)


def test_auto_precision_is_int8_only_for_whisper_small_on_cpu(model_directory):
    assert WhisperFrontEnd().get_precision() == ("int8" if has_int8_kernel() else "float32")
    assert WhisperFrontEnd(layers=[8]).get_precision() == "float32"
    assert WhisperFrontEnd().to("meta").get_precision() == "float32"
    assert WhisperFrontEnd(model="openai/whisper-tiny").get_precision() == "float32"
    assert create_frontend(model_directory).get_precision() == "float32"


def test_int8_approximates_float32(model_directory):
    waveforms = generate_noise(2, RATE)
    frontend = create_frontend(model_directory, precision="int8")
    error = frontend(waveforms) - create_frontend(model_directory, precision="float32")(waveforms)
    assert frontend.get_precision() == "int8"
    assert 0 < error.abs().mean() < 0.03


def test_int8_merges_only_units_with_decayed_weights(reference_encoder, tmp_path):
    encoder, waveforms = copy.deepcopy(reference_encoder), generate_noise(2, RATE)
    for layer in encoder.layers:
        layer.fc1.weight[::4] *= 0.1
        layer.fc2.weight[:, ::4] *= 0.1
    frontend = create_frontend(write_checkpoint(encoder, tmp_path), precision="int8")
    error = frontend(waveforms) - create_frontend(tmp_path, precision="float32")(waveforms)
    assert error.abs().mean() < 0.03
    first, second, _ = frontend.encoder.layers
    assert first.feed_forward.kept_indices.tolist() == [unit for unit in range(512) if unit % 4]
    assert len(second.feed_forward.up_projection.weight) == 384


@pytest.fixture(scope="module")
def emodb_clips(real_data):
    paths = sorted((real_data / "emodb" / "wav").glob("*.wav"))[::70]
    clips = (soundfile.read(path, dtype="float32")[0] for path in paths)
    return [preprocess_waveform(clip, RATE, RATE, speech_only=True) for clip in clips]


def compute_accurate_scores(frontend, clips):
    features = extract_features(frontend, clips, torch.device("cpu"))
    return load_model("accurate").score(lambda _: features, len(clips))


def test_int8_keeps_scores_of_accurate_model(emodb_clips):
    actual, expected = (
        compute_accurate_scores(WhisperFrontEnd(precision=precision), emodb_clips)
        for precision in ("int8", "float32")
    )
    assert (actual - expected).abs().mean() < 0.1
    assert (actual - expected).abs().max() < 0.3


def test_int8_scores_are_independent_of_batch_and_thread_count(emodb_clips):
    with use_thread_count(1):
        expected = compute_accurate_scores(WhisperFrontEnd(precision="int8"), emodb_clips[:3])
    with use_thread_count(3):
        frontend = WhisperFrontEnd(precision="int8")
        actual = torch.cat([compute_accurate_scores(frontend, [clip]) for clip in emodb_clips[:3]])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("rate", [8000, 16_000])
def test_features_are_invariant_to_batch_and_padding(model_directory, rate, precision):
    frontend = create_frontend(model_directory, sample_rate=rate, precision=precision)
    waveforms, lengths = generate_noise(5, 7 * rate), [rate, 5003, 7 * rate - 1, 1, 0]
    batched = frontend(waveforms, lengths)
    for row, length in enumerate(lengths):
        torch.testing.assert_close(batched[row], frontend(waveforms[None, row, :length])[0])


def test_padded_segment_batches_match_single_segments(model_directory, monkeypatch):
    frontend = create_frontend(model_directory, precision="float32")
    waveforms, lengths = generate_noise(5, 7 * RATE), [RATE, 5003, 7 * RATE - 1, 1, 0]
    expected = frontend(waveforms, lengths)
    monkeypatch.setattr(frontend_module, "_CPU_BATCH_SEGMENTS", 4)
    torch.testing.assert_close(frontend(waveforms, lengths), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("sample_count", [18 * RATE, 13 * RATE + 1])
def test_long_utterance_is_mean_of_equal_segments(model_directory, sample_count):
    frontend, waveforms = create_frontend(model_directory), generate_noise(1, sample_count)
    expected = sum(frontend(segment) for segment in waveforms.tensor_split(3, dim=1)) / 3
    torch.testing.assert_close(frontend(waveforms), expected)


def test_weights_load_once_on_first_use_from_any_thread(model_directory):
    encoder_class = frontend_module.WhisperEncoder
    with mock.patch.object(frontend_module, "WhisperEncoder", wraps=encoder_class) as constructor:
        frontend = create_frontend(model_directory)
        assert constructor.call_count == 0
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(frontend, [generate_noise(1, RATE)] * 4))
        assert constructor.call_count == 1
    torch.testing.assert_close(outputs[1:], outputs[:-1])


def test_loaded_weights_are_omitted_from_state_dict_and_pickle(model_directory):
    frontend = create_frontend(model_directory)
    frontend.load_weights()
    assert not frontend.state_dict()
    assert pickle.loads(pickle.dumps(frontend)).encoder is None
    assert frontend.encoder is not None


def test_loaded_weights_move_with_module(model_directory):
    frontend = create_frontend(model_directory, precision="float32")
    frontend.load_weights()
    assert all(buffer.is_meta for buffer in frontend.to("meta").encoder.buffers())


def test_export_without_loaded_weights_names_load_weights(model_directory):
    with pytest.raises(AngerError, match="load_weights"):
        torch.export.export(create_frontend(model_directory), (generate_noise(1, RATE),))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_loaded_frontend_switches_to_float32_on_gpu(model_directory, monkeypatch):
    digest = create_frontend(model_directory).get_weights_identity()["digest"]
    monkeypatch.setattr(frontend_module, "_SMALL_DIGEST", digest)
    frontend, waveforms = create_frontend(model_directory), generate_noise(3, 7 * RATE)
    lengths = [RATE, 7 * RATE, 0]
    frontend.load_weights()
    expected = create_frontend(model_directory, precision="float32")(waveforms, lengths)
    actual = frontend.cuda()(waveforms, lengths)
    assert frontend.get_precision() == "float32"
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": []}, "frontend.layers"),
        ({"layers": [0]}, "frontend.layers"),
        ({"layers": [4]}, "4 layers or more"),
        ({"width": None}, "set frontend.width"),
        ({"width": 64}, "must be 128, not 64"),
        ({"precision": "half"}, "frontend.precision .* not 'half'"),
        ({"digest": "abc"}, "frontend.digest .* not 'abc'"),
        ({"revision": 7}, "frontend.revision .* not 7"),
        ({"revision": "main"}, "frontend.revision=main applies only to a hub name"),
    ],
)
def test_frontend_rejects_invalid_settings(model_directory, settings, message):
    with pytest.raises(AngerError, match=message):
        create_frontend(model_directory, **settings).load_weights()
