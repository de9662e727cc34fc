import numpy as np
import pytest
import soundfile
from scipy.io import savemat

from anger.audio.decode import read_audio
from anger.errors import AngerError
from anger.simulation.band import apply_telephone_band
from anger.simulation.channel import Condition
from anger.simulation.codecs import check_codec
from anger.simulation.noise import SNR_DEFINITIONS, load_noise

RATE = 16000
LOW_RATE_CODECS = ["amr_4.75kbps", "mp3_8kbps", "mp3_16kbps", "opus_6kbps", "opus_12kbps"]


def generate_tone(hertz, length=RATE, rate=RATE):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(length) / rate)).astype(np.float32)


def compute_ratio_db(signal, noise):
    return 10 * np.log10(np.mean(signal**2) / np.mean(noise**2))


def apply_condition(condition, samples, seed=0):
    return condition.apply(samples, RATE, np.random.default_rng(seed))[0]


def write_wav(path, samples):
    soundfile.write(path, samples, RATE, subtype="FLOAT")
    return str(path)


@pytest.fixture
def white_noise(tmp_path):
    return write_wav(tmp_path / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 5000))


@pytest.fixture(params=["pcm", "ulaw", "alaw", "gsm", "amr", *LOW_RATE_CODECS])
def codec(request):
    if request.param.startswith("amr"):
        try:
            check_codec(request.param)
        except AngerError as error:
            pytest.skip(str(error))
    return request.param


def extract_added_noise(speech, noise, snr, definition):
    return apply_condition(Condition("c", None, noise, snr, definition), speech) - speech


def test_clean_condition_is_identity():
    samples, rate = Condition("clean").apply(generate_tone(50), RATE, np.random.default_rng(0))
    assert rate == RATE
    np.testing.assert_array_equal(samples, generate_tone(50))


def test_whole_snr_is_exact_at_any_length(white_noise):
    rng = np.random.default_rng(1)
    for length, snr in zip(rng.integers(50, 30_000, 20), rng.uniform(-20, 40, 20), strict=True):
        speech = generate_tone(440, length)
        noise = extract_added_noise(speech, white_noise, snr, "whole")
        assert noise.dtype == np.float32
        assert compute_ratio_db(speech, noise) == pytest.approx(snr, abs=0.01)


def test_active_snr_excludes_long_pauses(white_noise):
    speech = np.concatenate([generate_tone(440), np.zeros(3 * RATE, np.float32)]) + 1e-3
    with_hangover = speech[: round(1.2 * RATE)]
    noise = extract_added_noise(speech, white_noise, 10, "active")
    assert compute_ratio_db(with_hangover, noise) == pytest.approx(10, abs=0.1)


def test_band_snr_excludes_low_frequencies(tmp_path):
    noise = write_wav(tmp_path / "car.wav", generate_tone(60) + 0.1 * generate_tone(2000))
    in_all_bands = compute_ratio_db(
        generate_tone(440), extract_added_noise(generate_tone(440), noise, 10, "band")
    )
    assert in_all_bands == pytest.approx(10 - 20, abs=0.2)


def test_segmental_snr_averages_decibels(white_noise):
    speech = np.concatenate(
        [generate_tone(500), 0.01 * generate_tone(500), np.zeros(RATE, np.float32)]
    )
    noise = extract_added_noise(speech, white_noise, 5, "segmental")
    assert compute_ratio_db(generate_tone(500), noise) == pytest.approx(5 + 40 / 2, abs=0.2)


def test_condition_is_deterministic_for_a_seed(white_noise):
    condition = Condition("c", "gsm", white_noise, 0)
    np.testing.assert_array_equal(
        apply_condition(condition, generate_tone(440), 1),
        apply_condition(condition, generate_tone(440), 1),
    )
    assert not np.allclose(
        apply_condition(condition, generate_tone(440), 1),
        apply_condition(condition, generate_tone(440), 2),
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("definition", SNR_DEFINITIONS)
def test_condition_adds_no_noise_if_either_signal_is_silent(white_noise, tmp_path, definition):
    silence = np.zeros(RATE, np.float32)
    assert not extract_added_noise(silence, white_noise, 0, definition).any()
    assert not extract_added_noise(
        generate_tone(440), write_wav(tmp_path / "none.wav", silence), 0, definition
    ).any()
    assert np.isfinite(
        extract_added_noise(generate_tone(440)[5:6], white_noise, 0, definition)
    ).all()


@pytest.mark.parametrize(
    ("hertz", "gain"), [(150, 0), (350, 1), (1000, 1), (3400, 1), (3600, 0), (7000, 0)]
)
def test_telephone_band_has_no_delay(hertz, gain):
    expected = gain * generate_tone(hertz, 8000, 8000)
    np.testing.assert_allclose(
        apply_telephone_band(generate_tone(hertz), RATE)[200:-200], expected[200:-200], atol=2e-3
    )


def test_codec_keeps_length_and_alignment(codec):
    time = np.arange(RATE + 322) / RATE
    sweep = (0.3 * np.sin(2 * np.pi * (400 * time + 500 * time**2))).astype(np.float32)
    filtered = apply_telephone_band(sweep, RATE)
    coded, rate = Condition("c", codec).apply(sweep, RATE, np.random.default_rng(0))
    assert (rate, coded.shape, coded.dtype) == (8000, filtered.shape, np.float32)
    assert abs(np.correlate(coded, filtered, "same").argmax() - len(filtered) // 2) <= 1
    limits = {"pcm": (70, 100), "ulaw": (30, 45), "alaw": (30, 45)}
    low, high = limits.get(codec, (0 if "opus" in codec else 3, 30))  # Opus shifts the phase
    assert low < compute_ratio_db(filtered, coded - filtered) < high


@pytest.mark.parametrize("length", [0, 2, 318])
def test_codec_accepts_short_silence(codec, length):
    coded = apply_condition(Condition("c", codec), np.zeros(length, np.float32))
    np.testing.assert_allclose(coded, np.zeros(length // 2), atol=0.01)


def test_codec_scales_loud_input_without_clipping(white_noise):
    loud = apply_telephone_band(
        apply_condition(Condition("c", None, white_noise, -15), generate_tone(440)), RATE
    )
    assert np.abs(loud).max() > 2
    coded = apply_condition(Condition("c", "pcm", white_noise, -15), generate_tone(440))
    np.testing.assert_allclose(coded, loud / np.abs(loud).max(), atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "full_scale"),
    [("int16", 2**15), ("float64", 2**15), ("int32", 2**31), ("float64", 1), ("float32", 1)],
)
def test_load_noise_reads_mat_at_19980_hz_in_unit_range(tmp_path, dtype, full_scale):
    pcm = (generate_tone(1000, 19980, 19980) * full_scale).astype(dtype)
    savemat(tmp_path / "volvo.mat", {"volvo": pcm[:, None]})
    noise = load_noise(str(tmp_path / "volvo.mat"), RATE)
    np.testing.assert_allclose(noise[200:-200], generate_tone(1000)[200:-200], atol=1e-3)


def test_load_noise_rejects_invalid_mat_files(tmp_path):
    savemat(tmp_path / "two.mat", {"a": np.ones(9), "b": np.ones(9)})
    (tmp_path / "page.mat").write_text("<html></html>")
    for name in ["two.mat", "page.mat"]:
        with pytest.raises(AngerError, match=name):
            load_noise(str(tmp_path / name), RATE)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"codec": "mp3"}, "unknown codec 'mp3'"),
        ({"noise": "missing.wav", "snr": 0}, "missing.wav does not exist"),
        ({"noise": __file__}, "needs an `snr`"),
        ({"noise": __file__, "snr": float("nan")}, "needs an `snr`"),
        ({"noise": __file__, "snr": "10dB"}, "needs an `snr`"),
        ({"snr": 0}, "no `noise`"),
        ({"snr_definition": "peak"}, "unknown snr_definition"),
    ],
)
def test_condition_rejects_invalid_settings(settings, cause):
    with pytest.raises(AngerError, match=cause):
        Condition("c", **settings)


def test_amr_without_sox_names_packages_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    check_codec.cache_clear()
    with pytest.raises(AngerError, match="needs sox"):
        Condition("c", "amr")


def test_codec_keeps_real_speech_aligned(real_data, codec):
    speech = read_audio(real_data / "emodb" / "wav" / "03a01Wa.wav")[0][0]
    car = str(real_data / "noisex" / "volvo.wav")
    coded = apply_condition(Condition("car30", codec, car, 30), speech)
    assert np.corrcoef(coded, apply_telephone_band(speech, RATE))[0, 1] > 0.7
