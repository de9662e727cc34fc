import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from anger.errors import AngerError
from anger.simulation.augment import Augmenter

RATE = 16_000
TRANSFORMS = ["crop", "speed", "reverb", "noise", "colour", "gain", "telephone", "packet_loss"]
FULL_AUGMENTER = Augmenter(**dict.fromkeys(TRANSFORMS, 1))


def create_augmenter(*transforms, **settings):
    return Augmenter(**{name: float(name in transforms) for name in TRANSFORMS}, **settings)


def generate_tone(hz, rate=RATE):
    return 0.1 * np.sin(2 * np.pi * hz * np.arange(rate) / rate).astype(np.float32)


def apply_augmenter(augmenter, samples, seed=0, rate=RATE, babble_source=None):
    babble_source = babble_source or (generate_tone(2000, 8000), 8000)
    return augmenter.apply(samples, rate, np.random.default_rng(seed), lambda: babble_source)


def compute_band_fraction(samples, low, high):
    power, hz = np.abs(np.fft.rfft(samples)) ** 2, np.fft.rfftfreq(len(samples), 1 / RATE)
    return power[(low <= hz) & (hz <= high)].sum() / power.sum()


def compute_ratio_db(signal, reference):
    return 10 * np.log10(np.sum(signal**2) / np.sum(reference**2))


def test_augmenter_with_zero_probabilities_is_identity():
    samples, rate = apply_augmenter(create_augmenter(), generate_tone(440))
    assert rate == RATE
    np.testing.assert_array_equal(samples, generate_tone(440))


def test_augmenter_is_deterministic_across_threads():
    speech = generate_tone(440)

    def augment_with_seed(seed):
        return apply_augmenter(FULL_AUGMENTER, speech, seed)[0].tobytes()

    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(augment_with_seed, range(12)))
    assert threaded == [augment_with_seed(seed) for seed in range(12)]
    assert len(set(threaded)) == 12
    np.testing.assert_array_equal(speech, generate_tone(440))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rate", [8000, 44_100])
@pytest.mark.parametrize("length", [0, 1, 7, 4000])
def test_augmenter_keeps_silence_at_any_length(length, rate):
    silence = np.zeros(length, np.float32)
    for seed in range(6):
        augmenter = dataclasses.replace(FULL_AUGMENTER, telephone=0)
        samples, _ = apply_augmenter(
            augmenter, silence, seed, rate, babble_source=(silence[: seed % 2], rate)
        )
        assert samples.dtype == np.float32
        assert not samples.any()


def test_crop_avoids_pauses():
    mostly_silent = np.pad(generate_tone(440), (5 * RATE, 0))
    for seed in range(10):
        samples, _ = apply_augmenter(
            create_augmenter("crop", crop_seconds=[0.5, 0.5]), mostly_silent, seed
        )
        assert len(samples) == RATE / 2
        assert np.count_nonzero(samples) > 0.45 * len(samples)


def test_speed_scales_pitch_and_duration():
    samples, _ = apply_augmenter(
        create_augmenter("speed", speed_factor=[1.25, 1.25]), generate_tone(400)
    )
    assert len(samples) == RATE / 1.25
    assert compute_band_fraction(samples, 495, 505) > 0.99


def test_reverb_has_requested_decay_and_level():
    impulse = np.zeros(RATE, np.float32)
    impulse[0] = 1
    response, _ = apply_augmenter(
        create_augmenter("reverb", reverb_seconds=[0.5, 0.5], direct_db=[6, 6]), impulse
    )
    assert compute_ratio_db(response[:1], response[1:]) == pytest.approx(6, abs=0.1)
    assert compute_ratio_db(response[1:2000], response[4001:6000]) == pytest.approx(30, abs=2)


def test_noise_of_each_kind_has_requested_snr(tmp_path):
    soundfile.write(tmp_path / "whistle.wav", generate_tone(6000, 22_050), 22_050)
    augmenter = create_augmenter("noise", snr_db=[5, 5], sounds_dir=str(tmp_path))
    kinds = set()
    for seed in range(15):
        noise = apply_augmenter(augmenter, generate_tone(440), seed)[0] - generate_tone(440)
        assert compute_ratio_db(generate_tone(440), noise) == pytest.approx(5, abs=0.01)
        if compute_band_fraction(noise, 5990, 6010) > 0.95:
            kinds.add("sound")
        elif compute_band_fraction(noise, 1350, 2650) > 0.95:
            kinds.add("babble")
            assert compute_band_fraction(noise, 1990, 2010) < 0.9  # copies at babble_source speeds
        else:
            kinds.add("coloured")
    assert kinds == {"sound", "babble", "coloured"}


def test_sounds_dir_skips_hidden_files_and_reports_dangling_links(tmp_path):
    for name in ["valid/a.wav", "valid/._a.wav", "valid/b.m4a", "broken/a.wav"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = (f"{tmp_path}/valid/a.wav", f"{tmp_path}/valid/b.m4a")
    assert Augmenter(sounds_dir=f"{tmp_path}/valid").list_sounds() == expected
    (tmp_path / "broken/b.wav").symlink_to(tmp_path / "missing")
    with pytest.raises(AngerError, match="sounds_dir: .*b.wav cannot be read"):
        Augmenter(sounds_dir=f"{tmp_path}/broken")


def test_colour_scales_frequencies_and_adds_none():
    chord = generate_tone(300) + generate_tone(3000)
    coloured = [
        apply_augmenter(create_augmenter("colour", colour_db=[6, 6]), chord, seed)[0]
        for seed in range(10)
    ]
    low = np.array([compute_band_fraction(samples, 290, 310) for samples in coloured])
    high = np.array([compute_band_fraction(samples, 2990, 3010) for samples in coloured])
    assert low.min() < 0.35 and low.max() > 0.65
    assert (low + high > 0.99).all()


def test_gain_scales_and_clips():
    quiet, _ = apply_augmenter(create_augmenter("gain", gain_db=[-20, -20]), generate_tone(440))
    np.testing.assert_allclose(quiet, generate_tone(440) / 10, atol=1e-7)
    assert (
        np.abs(
            apply_augmenter(create_augmenter("gain", gain_db=[30, 30]), generate_tone(440))[0]
        ).max()
        == 1
    )


def test_telephone_removes_out_of_band_tones():
    samples, rate = apply_augmenter(
        create_augmenter("telephone", codecs=["ulaw"]),
        generate_tone(100) + generate_tone(1000) + generate_tone(6000),
    )
    assert rate == 8000
    assert -50 < compute_ratio_db(samples - generate_tone(1000, rate), samples) < -20


def test_packet_loss_zeroes_whole_packets():
    constant = np.ones(20 * RATE, np.float32)
    packets = apply_augmenter(create_augmenter("packet_loss", lost_share=[0.2, 0.2]), constant)[
        0
    ].reshape(-1, 320)
    assert (packets == packets[:, :1]).all()
    assert packets.mean() == pytest.approx(0.8, abs=0.04)


def test_augmenter_round_trips_through_json():
    restored = Augmenter(**json.loads(json.dumps(dataclasses.asdict(FULL_AUGMENTER))))
    assert {restored} == {FULL_AUGMENTER}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("noise", 1.5),
        ("snr_db", 10),
        ("snr_db", [10, 0]),
        ("speed_factor", [0, 1]),
        ("codecs", "gsm"),
        ("codecs", ["mp3"]),
        ("sounds_dir", "no/such/directory"),
    ],
)
def test_augmenter_error_names_invalid_setting(name, value):
    with pytest.raises(AngerError, match=name.removesuffix("s")):
        Augmenter(**{name: value})
