import numpy as np
import pytest
import torch

import anger


def create_random_filter(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    ar = anger.ARFilter(features=5, r=int(rng.integers(1, 10)), s=int(rng.integers(1, 6)))
    ar.taps.normal_()
    ar.bias.normal_()
    return ar, [torch.randn(n, 5) for n in (1, 2, *rng.integers(3, 90, 4))]


def stack_lagged_frames(x, ar):
    """(frames, features, r)"""
    steps = range(1, ar.r + 1)
    return torch.stack([x[(torch.arange(len(x)) - ar.s * k).clamp(min=0)] for k in steps], dim=2)


@pytest.mark.parametrize("seed", range(8))
def test_output_matches_the_formula(seed):
    ar, utterances = create_random_filter(seed)
    expected = [ar.bias + (ar.taps * stack_lagged_frames(x, ar)).sum(2) for x in utterances]
    torch.testing.assert_close(ar.filter_packed(utterances), torch.cat(expected))
    padded = torch.nn.utils.rnn.pad_sequence(utterances, batch_first=True, padding_value=1e9)
    filtered = ar(padded, torch.tensor([len(x) for x in utterances]))
    torch.testing.assert_close(filtered, torch.nn.utils.rnn.pad_sequence(expected, True))


@pytest.mark.parametrize("seed", range(4))
def test_fit_matches_least_squares(seed):
    ar, utterances = create_random_filter(seed)
    utterances = [x.cumsum(0) + 30 for x in utterances]
    ar.fit(utterances)
    lagged = torch.cat([stack_lagged_frames(x, ar) for x in utterances]).double()
    for j in range(5):
        design = np.c_[lagged[:, j], np.ones(len(lagged))]
        solution = np.linalg.lstsq(design, torch.cat(utterances)[:, j].double(), rcond=None)[0]
        np.testing.assert_allclose([*ar.taps[j], ar.bias[j]], solution, atol=1e-4)


def test_constant_feature_is_predicted_exactly():
    x = torch.tensor([0.0, -23.0]).expand(3, 10, 2)
    torch.testing.assert_close(anger.ARFilter(2).fit(x)(x), x)


def test_order_zero_is_the_identity():
    x = torch.randn(2, 7, 3)
    assert torch.equal(anger.ARFilter(3, r=0)(x), x)


@pytest.mark.parametrize("learnable", [False, True])
def test_only_learnable_taps_receive_gradients(learnable):
    ar = anger.ARFilter(3, learnable=learnable)
    ar(torch.randn(2, 50, 3, requires_grad=True)).square().sum().backward()
    assert (ar.taps.grad is not None and bool(ar.taps.grad.all())) == learnable


def test_compute_gain_matches_a_filtered_sinusoid():
    ar, _ = create_random_filter(0)
    ar.bias.zero_()
    wave = torch.sin(2 * torch.pi * 0.03 * torch.arange(1100))[None, :, None].expand(1, -1, 5)
    gain = (2 * ar(wave)[0, 100:].square().mean(0)).sqrt()
    torch.testing.assert_close(ar.compute_gain(torch.tensor([0.03]))[:, 0], gain, atol=1e-3, rtol=0)


@pytest.mark.parametrize("learnable", [False, True])
def test_state_dict_loads_between_fixed_and_learnable_filters(learnable):
    source = anger.ARFilter(3, learnable=not learnable).fit(torch.randn(2, 90, 3))
    destination = anger.ARFilter(3, learnable=learnable)
    destination.load_state_dict(source.state_dict())
    assert torch.equal(destination.taps, source.taps)
    assert torch.equal((destination if learnable else source).least_squares_taps, source.taps)


def test_filter_computes_in_float32_under_autocast_and_with_half_input():
    ar, x = create_random_filter(0)[0], torch.randn(2, 50, 5).half()
    with torch.autocast("cpu"):
        assert torch.equal(ar(x), ar(x.float()))
    assert ar(x).dtype == ar.half()(x).dtype == torch.float32


def test_filter_exports_with_a_dynamic_length():
    ar, x = create_random_filter(0)[0], torch.randn(2, 80, 5)
    exported = torch.export.export(
        ar, (x[:, :50].clone(),), dynamic_shapes=[{1: torch.export.Dim.AUTO}]
    )
    torch.testing.assert_close(exported.module()(x), ar(x))
