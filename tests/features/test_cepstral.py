import librosa
import numpy as np
import pytest
import scipy.signal
import torch
import torchaudio

import anger
from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.features.frontend import extract_features
from anger.features.linear_prediction import solve_levinson_durbin
from anger.features.rasta_mfcc import RastaMFCC
from anger.features.temporal_filters import apply_rasta_filter

FRONT_ENDS = {
    "mfcc-8k": lambda: anger.MFCC(8000),
    "mfcc-16k": lambda: anger.MFCC(16000),
    "lp-8k": lambda: anger.LPMFCC(8000),
    "lp-16k": lambda: anger.LPMFCC(16000),
    "high-bank": lambda: RastaMFCC(),
    "low-bank": lambda: RastaMFCC(filters=48, low=20, high=600, fft_size=1024),
    "sparse-frames": lambda: anger.LPMFCC(11025, window_seconds=0.011, hop_seconds=0.03, cepstra=5),
}


@pytest.fixture(params=FRONT_ENDS)
def frontend(request):
    return FRONT_ENDS[request.param]()


@pytest.fixture(scope="module")
def speech():
    return torch.from_numpy(read_utterance(create_demo_corpus()[0])[0][:16000].copy())


def extract_windowed_frames(frontend, samples):
    samples = torchaudio.functional.preemphasis(samples)
    return (samples.unfold(0, len(frontend.window), frontend.hop_length) * frontend.window).double()


def compute_librosa_lpc(frames, order):
    # librosa uses Burg's method, which is the autocorrelation method on a zero-padded frame.
    return librosa.lpc(np.pad(frames.numpy(), ((0, 0), (order, order))), order=order)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_mfcc_matches_torchaudio(speech, rate):
    frontend = anger.MFCC(rate)
    frames = extract_windowed_frames(frontend, speech)
    power = torch.fft.rfft(frames, frontend.fft_size).abs().square().float()
    filters, bins = frontend.filter_bank.shape
    mel = torchaudio.transforms.MelScale(filters, rate, n_stft=bins)(power.T)
    cepstra = torchaudio.functional.create_dct(13, filters, "ortho").T @ mel.log()
    energy = frames.square().sum(1).log().float()
    static = torch.cat([cepstra[1:], (energy - energy.mean())[None]])
    deltas = torchaudio.functional.compute_deltas(static)
    expected = torch.cat([static, deltas, torchaudio.functional.compute_deltas(deltas)]).T
    torch.testing.assert_close(frontend(speech[None])[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("rate", "frame_length", "hop_length", "cepstra", "fft_size"),
    [(22_050, 551, 220, 19, 1024), (44_100, 1103, 441, 39, 2048), (8000, 255, 301, 1, 256)],
)
@pytest.mark.parametrize("frontend_class", [anger.MFCC, RastaMFCC])
def test_other_settings_match_librosa(
    speech, frontend_class, rate, frame_length, hop_length, cepstra, fft_size
):
    timing = {"window_seconds": frame_length / rate, "hop_seconds": hop_length / rate}
    frontend = frontend_class(rate, 40, cepstra=cepstra, **timing)
    samples = scipy.signal.lfilter([1, -0.97], 1, speech.double())
    left_margin = (fft_size - frame_length) // 2  # librosa centres the window in the FFT
    mel = librosa.feature.melspectrogram(
        y=np.pad(samples, (left_margin, fft_size - frame_length - left_margin)),
        sr=rate,
        n_fft=fft_size,
        win_length=frame_length,
        hop_length=hop_length,
        window=np.hamming(frame_length),
        center=False,
        n_mels=40,
        fmin=frontend.low,
        fmax=frontend.high,
        htk=True,
        norm=None,
    )
    c0, *static = librosa.feature.mfcc(S=np.log(mel), n_mfcc=cepstra + 1)
    if frontend_class is RastaMFCC:
        changes = np.array(static) - np.array(static)[:, :1]
        static = [*scipy.signal.lfilter([0.2, 0.1, 0, -0.1, -0.2], [1, -0.94], changes), c0]
    else:
        frames = librosa.util.frame(samples, frame_length=frame_length, hop_length=hop_length)
        energy = np.log(np.hamming(frame_length) ** 2 @ frames**2)
        static.append(energy - energy.mean())
    deltas = librosa.feature.delta(np.array(static), width=5, mode="nearest")
    expected = np.concatenate(
        [static, deltas, librosa.feature.delta(deltas, width=5, mode="nearest")]
    )
    np.testing.assert_allclose(frontend(speech[None])[0], expected.T, atol=2e-3)


def test_solve_levinson_durbin_matches_librosa(speech):
    frames = extract_windowed_frames(anger.LPMFCC(16000), speech * 1000)
    lags = torch.stack([(frames[:, k:] * frames[:, : 400 - k]).sum(1) for k in range(21)])
    np.testing.assert_allclose(
        solve_levinson_durbin(lags).T, compute_librosa_lpc(frames, 20), atol=2e-3
    )


@pytest.mark.parametrize(
    ("rate", "frame_length", "cepstra"),
    [(8000, 200, 12), (16_000, 400, 12), (22_050, 511, 19), (44_100, 1103, 7)],
)
def test_lp_mfcc_matches_librosa(speech, rate, frame_length, cepstra):
    frontend = anger.LPMFCC(rate, window_seconds=frame_length / rate, cepstra=cepstra)
    coefficients = compute_librosa_lpc(extract_windowed_frames(frontend, speech), frontend.order)
    spectrum = np.abs(np.fft.rfft(coefficients, frontend.fft_size)) ** -2
    mel = librosa.feature.melspectrogram(
        S=spectrum.T, sr=rate, n_mels=len(frontend.filter_bank), htk=True, norm=None
    )
    expected = librosa.feature.mfcc(S=np.log(mel), n_mfcc=cepstra + 1)[1:].T
    np.testing.assert_allclose(frontend(speech[None])[0, :, :cepstra], expected, atol=5e-3)


@pytest.mark.parametrize("pole", [0, 0.94, 0.999])
def test_apply_rasta_filter_matches_scipy(pole):
    frames = torch.randn(2, 3000, 3, generator=torch.Generator().manual_seed(0)) * 20
    steady_state_input = np.concatenate([frames[:, :1].repeat(1, 30_000, 1), frames], axis=1)
    expected = scipy.signal.lfilter(
        [0.2, 0.1, 0, -0.1, -0.2], [1, -pole], steady_state_input, axis=1
    )
    np.testing.assert_allclose(apply_rasta_filter(frames, pole), expected[:, 30_000:], atol=1e-3)


def test_low_filter_bank_has_no_empty_filter():
    frontend = FRONT_ENDS["low-bank"]()
    assert ((frontend.filter_bank > 0).sum(1) >= 2).all()
    assert not frontend.filter_bank[:, 1024 * 610 // 8000 :].any()
    assert len(frontend.window) == 205


@pytest.mark.parametrize("seed", range(3))
def test_cepstra_are_invariant_to_batch_and_padding(frontend, speech, seed):
    rng = np.random.default_rng(seed)
    lengths = torch.tensor([0, 1, 199, 16000, *rng.integers(200, 16000, 124)])[rng.permutation(128)]
    batch = speech * torch.from_numpy(rng.uniform(0.01, 1, (128, 1))).float()
    batch[torch.arange(16000) >= lengths[:, None]] = float("nan")
    batched = frontend(batch, lengths)
    for row, length, count in zip(range(128), lengths, frontend.count_frames(lengths), strict=True):
        expected = frontend(batch[row : row + 1, :length])[0]
        torch.testing.assert_close(batched[row, :count], expected, atol=2e-3, rtol=0)
        assert not batched[row, count:].any()


def test_lp_mfcc_is_continuous_across_blocks(speech):
    frontend, recording = anger.LPMFCC(16000), speech.repeat(40)
    frames = frontend(recording[None])[0]
    torch.testing.assert_close(frames[3010:3080], frames[10:80], atol=1e-3, rtol=0)


def test_cepstra_are_finite_for_silence_tones_and_clipping(frontend):
    time = torch.arange(8000)
    signals = [time * 0.0, time * 0.0 + 1, torch.sin(time * 0.3), torch.sin(time * 0.1).sign()]
    assert frontend(torch.stack([*signals, signals[2] * 1e-30])).isfinite().all()


def test_mfcc_is_invariant_to_gain(speech):
    for frontend in (anger.MFCC(16000), anger.LPMFCC(16000)):
        loud, quiet = frontend(torch.stack([speech, speech / 4]))
        torch.testing.assert_close(loud, quiet, atol=0.02, rtol=0)


def test_extract_features_keeps_order_and_empty_clips(speech):
    frontend, clips = anger.MFCC(8000), [speech[:n].numpy() for n in (900, 0, 8000, 5)]
    frames = extract_features(frontend, clips, torch.device("cpu"))
    assert [len(frames) for frames in frames] == [9, 0, 98, 1]
    torch.testing.assert_close(frames[0], frontend(clips[0][None])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: anger.MFCC(44100.0),
        lambda: anger.MFCC(window_seconds=25),
        lambda: anger.MFCC(hop_seconds=0),
        lambda: anger.MFCC(filters=20, cepstra=20),
        lambda: anger.LPMFCC(8000, order=200),
        lambda: RastaMFCC(44100, fft_size=512),
        lambda: anger.LPMFCC(8000, order=0),
        lambda: RastaMFCC("8000"),
        lambda: RastaMFCC(pole=1),
    ],
)
def test_constructor_rejects_invalid_settings(call):
    with pytest.raises(anger.AngerError):
        call()
