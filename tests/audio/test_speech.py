import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from anger.audio.decode import read_audio
from anger.audio.resample import resample
from anger.audio.silero import CONTEXT_SAMPLES, FRAME_SAMPLES, VAD_SAMPLE_RATE, WEIGHTS_PATH, Silero
from anger.audio.spans import Segmenter, Span
from anger.audio.speech import (
    VADConfig,
    VoiceActivityDetector,
    keep_speech,
    locate_speech,
    speech_finder,
)
from anger.audio.windowing import TurnWindower, split_recording
from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.errors import AngerError
from anger.simulation.channel import Condition
from anger.simulation.line_sounds import LINE_SOUNDS, generate_dtmf, generate_line_noise
from benchmarks.speech_data import append_soft_turn
from tests.audio.silero_reference import REFERENCE_PATH, generate_reference_signal


@pytest.fixture(scope="module")
def voices():
    return [
        resample(*read_utterance(item), VAD_SAMPLE_RATE)
        for item in create_demo_corpus(speakers=2, utterances=6)
    ]


@pytest.fixture(scope="module")
def call(voices):
    """Four turns at very different levels, item after two seconds of line noise."""
    turns = [
        np.pad(gain * voice, (2 * VAD_SAMPLE_RATE, 0))
        for gain, voice in zip([0.1, 1, 0.3, 0.05], voices, strict=False)
    ]
    samples = np.concatenate([*turns, np.zeros(VAD_SAMPLE_RATE + 77, np.float32)])
    return samples + 0.001 * generate_line_noise(
        len(samples) / VAD_SAMPLE_RATE, np.random.default_rng(0)
    )


def compute_probabilities(samples, split_indices=()):
    vad = speech_finder()
    state = vad.start()
    parts = [vad.feed(state, packet) for packet in np.split(samples, split_indices)]
    return np.concatenate([*parts, vad.flush(state)])


def segment_stream(samples, split_indices=()):
    segmenter = Segmenter()
    return segmenter.feed(compute_probabilities(samples, split_indices)) + segmenter.flush()


def segment_utterance(samples):
    return locate_speech(samples, VAD_SAMPLE_RATE)


def compute_speech_fraction(method, samples):
    return sum(end - start for start, end in method(samples)) / len(samples)


def read_at_vad_rate(path):
    channels, rate = read_audio(path)
    return resample(channels[0], rate, VAD_SAMPLE_RATE)


def test_silero_equals_torch_layers(voices):
    weights = load_file(WEIGHTS_PATH)
    frames = torch.from_numpy(voices[0]).unfold(0, CONTEXT_SAMPLES + FRAME_SAMPLES, FRAME_SAMPLES)
    padded = functional.pad(frames[:, None], (0, 32), "reflect")
    fourier = functional.conv1d(padded, weights["stft.forward_basis_buffer"], stride=64)
    features = torch.hypot(*fourier.chunk(2, dim=1))
    for layer, stride in enumerate([1, 2, 2, 1]):
        name = f"encoder.{layer}.reparam_conv"
        kernel, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        features = functional.conv1d(features, kernel, bias, stride, padding=1).relu()
    lstm = torch.nn.LSTM(128, 128).requires_grad_(False)
    lstm.load_state_dict({name: weights[f"decoder.rnn.{name[:-3]}"] for name in lstm.state_dict()})
    logits = lstm(features[..., 0])[0].relu() @ weights["decoder.decoder.2.weight"].flatten()
    expected = (logits + weights["decoder.decoder.2.bias"]).sigmoid()

    network = Silero()
    actual = network(network.compute_spectra(frames.numpy()), network.create_state())
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_silero_equals_its_reference_onnx_model():
    expected = json.loads(REFERENCE_PATH.read_text())["probabilities"]
    assert min(expected) < 0.01 and max(expected) > 0.99
    padded = np.pad(generate_reference_signal(), (CONTEXT_SAMPLES, 0))
    frames = np.lib.stride_tricks.sliding_window_view(padded, CONTEXT_SAMPLES + FRAME_SAMPLES)
    network = Silero()
    actual = network(network.compute_spectra(frames[::FRAME_SAMPLES]), network.create_state())
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_vad_probabilities_do_not_depend_on_packet_sizes(call):
    whole = compute_probabilities(call)
    assert len(whole) == -(-len(call) // FRAME_SAMPLES)
    random_indices = np.sort(np.random.default_rng(0).integers(len(call), size=150))
    for split_indices in (np.arange(0, len(call), 160), np.arange(1000), random_indices):
        np.testing.assert_array_equal(compute_probabilities(call, split_indices), whole)


def test_vad_is_thread_safe(voices):
    with ThreadPoolExecutor(4) as pool:
        threaded = list(
            pool.map(lambda voice: segment_stream(voice, range(0, len(voice), 160)), voices)
        )
    assert threaded == [segment_stream(voice) for voice in voices]


def test_vad_finds_turns_at_any_level(call, voices):
    lengths = np.array([len(voice) for voice in voices[:4]])
    ends = np.cumsum(lengths + 2 * VAD_SAMPLE_RATE)
    np.testing.assert_allclose(
        segment_stream(call), np.stack([ends - lengths, ends], 1), atol=0.3 * VAD_SAMPLE_RATE
    )


@pytest.mark.parametrize("method", [segment_stream, segment_utterance])
@pytest.mark.parametrize("gain", [0.1, 0.01, 30])
def test_vad_is_invariant_to_gain(call, method, gain):
    assert method(gain * call) == method(call) != []


@pytest.mark.parametrize("method", [segment_stream, segment_utterance])
@pytest.mark.parametrize("sound", LINE_SOUNDS)
def test_vad_rejects_line_sounds(sound, method):
    rng = np.random.default_rng(0)
    assert sum(bool(method(LINE_SOUNDS[sound](4, rng))) for _ in range(20)) <= 1


@pytest.mark.parametrize(
    "samples",
    [[], [0.5], [0.0] * VAD_SAMPLE_RATE, [0.5] * VAD_SAMPLE_RATE, [1e-30] * VAD_SAMPLE_RATE],
)
def test_vad_rejects_silent_and_tiny_inputs(samples):
    samples = np.array(samples, np.float32)
    assert len(keep_speech(samples, VAD_SAMPLE_RATE)) == 0
    assert segment_stream(samples) == []


@pytest.mark.parametrize("rate", [8000, 16000])
def test_keep_speech_is_invariant_to_zero_padding(voices, rate):
    for voice in voices:
        voice = resample(voice, VAD_SAMPLE_RATE, rate)
        kept = keep_speech(voice, rate)
        assert len(kept) > 0
        np.testing.assert_array_equal(keep_speech(np.pad(voice, 12_346), rate), kept)


def test_keep_speech_changes_little_with_quiet_padding(voices):
    padding = 0.005 * generate_line_noise(2, np.random.default_rng(0))
    padded = [np.concatenate([padding, voice, padding]) for voice in voices]
    lengths = np.array(
        [[len(keep_speech(x, VAD_SAMPLE_RATE)) for x in s] for s in (voices, padded)]
    )
    assert np.median(np.abs(lengths[1] - lengths[0])) == 0
    assert np.abs(lengths[1] - lengths[0]).sum() < 0.05 * lengths[0].sum()


def test_keep_speech_keeps_most_speech_energy(voices):
    kept = [
        np.square(keep_speech(voice, VAD_SAMPLE_RATE)).sum() / np.square(voice).sum()
        for voice in voices
    ]
    assert np.mean(kept) > 0.9


def test_keep_speech_removes_long_pause(voices):
    paused = np.concatenate([voices[0], np.zeros(3 * VAD_SAMPLE_RATE, np.float32), voices[1]])
    expected = sum(len(keep_speech(voice, VAD_SAMPLE_RATE)) for voice in voices[:2])
    assert len(keep_speech(paused, VAD_SAMPLE_RATE)) == pytest.approx(
        expected, abs=0.4 * VAD_SAMPLE_RATE
    )


def test_vad_rejects_dtmf():
    assert not any(segment_stream(generate_dtmf(2, np.random.default_rng(n))) for n in range(30))


def test_vad_ignores_speech_far_below_the_peak_until_the_peak_decays(voices):
    loud, faint = voices[0], 10 ** (-58 / 20) * voices[0]
    for pause_seconds, span_count in [(1, 1), (90, 2)]:
        pause = np.zeros(pause_seconds * VAD_SAMPLE_RATE, np.float32)
        assert len(segment_stream(np.concatenate([loud, pause, faint]))) == span_count


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pause_frames": 0.3}, "pause_frames must be an integer from 3 to 100, not 0.3"),
        ({"trim_db": float("nan")}, "trim_db must be a number"),
        ({"adapt_to_noise": "yes"}, "adapt_to_noise must be true or false"),
        ({"onset_threshold": 0.1}, "offset_threshold=0.15 must not exceed"),
        ({"lead_frames": 11}, "lead_frames=11 must not exceed"),
        ({"onset": 0.5}, "unknown key detector.vad.onset"),
    ],
)
def test_vad_config_names_invalid_setting(values, message):
    with pytest.raises(AngerError, match=message):
        VADConfig.parse_values(values)


@pytest.mark.parametrize("seed", range(6))
def test_windows_do_not_depend_on_packet_sizes_for_any_config(call, seed):
    rng = np.random.default_rng(seed)
    counts = {name: int(rng.integers(3, 30)) for name in asdict(VADConfig()) if "frames" in name}
    counts |= {"lead_frames": int(rng.integers(counts["pause_frames"] + 1)), "warm_up_frames": seed}
    config = VADConfig(**counts, adapt_to_noise=bool(seed % 2))
    rate = [8000, 11025, 48000][seed % 3]
    call = resample(np.pad(call, (rng.integers(30_000), 0)), VAD_SAMPLE_RATE, rate)
    windower, windows = TurnWindower(rate, 16000, config), []
    for packet in np.split(call, np.sort(rng.integers(len(call), size=60))):
        windows += windower.split_samples(packet)
    windows += windower.split_samples(call[:0], is_final=True)
    expected = split_recording(call, rate, 16000, config)
    assert len(expected) > 0
    for window, whole in zip([w for w in windows if w.samples is not None], expected, strict=True):
        assert window.span == whole.span
        np.testing.assert_array_equal(window.samples, whole.samples)


def test_segmenter_bridges_short_pauses_and_drops_short_spans():
    levels, frames = [0, 0.3, 0.9, 0, 0.3, 0, 0.9, 0, 0.3], [5, 2, 6, 9, 1, 10, 5, 10, 20]
    segmenter = Segmenter()
    spans = segmenter.feed(np.repeat(levels, frames)) + segmenter.flush()
    assert spans == [Span(3 * FRAME_SAMPLES, 23 * FRAME_SAMPLES)]


def test_segmenter_reports_ongoing_span_and_ends_it_within_350_ms(call):
    segmenter, spans = Segmenter(), []
    for frames, probability in enumerate(compute_probabilities(call), 1):
        ongoing, earliest = segmenter.ongoing, segmenter.earliest_start
        for span in segmenter.feed(np.array([probability])):
            assert span == ongoing and span.start == earliest
            assert frames * FRAME_SAMPLES - span.end < 0.35 * VAD_SAMPLE_RATE
            spans.append(span)
    assert len(spans) == 4


@pytest.mark.parametrize(
    ("noise", "snr", "max_missed"), [(None, None, 0), ("factory1", -10, 2), ("babble", -10, 0)]
)
def test_locate_speech_finds_angry_speech_in_telephone_noise(real_data, noise, snr, max_missed):
    condition = Condition("test", "gsm", noise and str(real_data / f"noisex/{noise}.wav"), snr)
    rng, kept = np.random.default_rng(0), []
    for path in sorted((real_data / "emodb" / "wav").glob("*W?.wav"))[::4]:
        channels, rate = read_audio(path)
        kept.append(
            compute_speech_fraction(segment_utterance, condition.apply(channels[0], rate, rng)[0])
        )
    assert kept.count(0) <= max_missed
    assert np.mean(kept) > 0.75


def test_stream_finds_every_scream(real_data):
    telephone, rng = Condition("test", "gsm"), np.random.default_rng(0)
    paths = sorted((real_data / "cremad" / "audio").glob("*_IEO_ANG_HI*"))
    assert len(paths) > 50
    for path, scream in zip(paths, map(read_at_vad_rate, paths), strict=True):
        assert segment_stream(scream), path.name
        assert segment_stream(telephone.apply(scream, VAD_SAMPLE_RATE, rng)[0]), path.name


def test_scream_pass_does_not_depend_on_packet_sizes(real_data):
    paths = sorted((real_data / "cremad" / "audio").glob("*_IEO_ANG_HI*"))[:12]
    samples = np.concatenate([read_at_vad_rate(path) for path in paths])
    whole = compute_probabilities(samples)
    without_pass = VoiceActivityDetector(VADConfig(scream_threshold=1))
    assert (whole[:-1] > without_pass.feed(without_pass.start(), samples)[: len(whole) - 1]).any()
    np.testing.assert_array_equal(
        compute_probabilities(samples, range(0, len(samples), 300)), whole
    )


def test_stream_finds_soft_turn_after_shout(real_data):
    shouts = sorted((real_data / "cremad" / "audio").glob("*_IEO_ANG_HI*"))
    soft_paths = sorted((real_data / "ravdess").rglob("03-01-01-01-01-01-*"))
    rng, fractions = np.random.default_rng(0), []
    for paths in zip(shouts, soft_paths, strict=False):
        samples, soft = append_soft_turn(*map(read_at_vad_rate, paths), rng)
        overlaps = [
            min(end, soft.end) - max(start, soft.start) for start, end in segment_stream(samples)
        ]
        fractions.append(max(overlaps) / (soft.end - soft.start))
    assert len(fractions) == 24
    assert np.mean(np.array(fractions) > 0.5) >= 0.9


def test_vad_rejects_most_environmental_sounds(real_data):
    clips = map(read_at_vad_rate, (real_data / "esc10" / "audio").glob("3-*"))
    assert np.mean([compute_speech_fraction(segment_stream, clip) for clip in clips]) < 0.08


def test_vad_finds_little_overlap_between_call_channels(real_data):
    recordings = list(map(read_at_vad_rate, (real_data / "calls").glob("*_0002f70f*.wav")))
    assert all(
        0.15 < compute_speech_fraction(segment_stream, recording) < 0.4 for recording in recordings
    )
    first, second = map(segment_stream, recordings)
    overlap = sum(max(min(a.end, b.end) - max(a.start, b.start), 0) for a in first for b in second)
    assert overlap < 2 * VAD_SAMPLE_RATE
