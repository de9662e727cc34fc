import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture

import anger
from anger.models.gmm.model import fit_gmms
from tests.models.gmm.helpers import compute_logits, make_clusters


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("components", "features", "offset"), [(1, 1, 0), (4, 7, 0), (16, 39, 1000), (100, 13, 0)]
)
def test_em_step_matches_scikit_learn(components, features, offset):
    frames = make_clusters(0, 20_000, features, spread=1)[0] + offset
    gmm = anger.DiagonalGMM(components, features).fit(frames, iterations=1)
    weights, means, variances = (tensor.double().numpy() for tensor in gmm.mixture)
    reference = GaussianMixture(
        components,
        covariance_type="diag",
        max_iter=1,
        reg_covar=0,
        init_params="random",
        weights_init=weights / weights.sum(),
        means_init=means,
        precisions_init=1 / variances,
    ).fit(frames.double().numpy())
    assert float(gmm.em_step(frames)) == pytest.approx(reference.lower_bound_, rel=1e-5)
    np.testing.assert_allclose(gmm.weights, reference.weights_, rtol=1e-4)
    np.testing.assert_allclose(gmm.means, reference.means_, atol=2e-4)
    np.testing.assert_allclose(gmm.variances, reference.covariances_, rtol=2e-4)
    np.testing.assert_allclose(
        gmm.log_prob(frames), reference.score_samples(frames.double().numpy()), atol=2e-3
    )


@pytest.mark.parametrize("seed", range(5))
def test_em_step_increases_likelihood_and_finds_clusters(seed):
    frames, centres = make_clusters(seed)
    gmm = anger.DiagonalGMM(8, 7).fit(frames, iterations=0)
    likelihoods = torch.stack([gmm.em_step(frames) for _ in range(15)])
    assert (likelihoods.diff() > -1e-5).all()
    assert torch.cdist(centres, gmm.means).amin(1).max() < 1.2


def test_fit_ignores_global_random_state():
    frames = make_clusters(0)[0]
    models = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        models.append(anger.DiagonalGMM(6, 7).fit(frames, iterations=2))
    assert torch.equal(models[0].means, models[1].means)


@pytest.mark.parametrize(
    "frames",
    [
        torch.zeros(500, 3),
        torch.full((500, 3), -1234.567),
        torch.tensor([[1.0, 2, 3]]),
        make_clusters(0, 5, 3)[0],
        make_clusters(0, 3, 3)[0].repeat(400, 1),
        torch.cat([make_clusters(0, 500, 3)[0], torch.full((1, 3), 1e6)]),
        make_clusters(0, 500, 3)[0] * torch.tensor([1e-8, 0, 1e5]),
    ],
    ids=["zeros", "constant", "one", "few", "repeated", "outlier", "scales"],
)
def test_fit_stays_finite_on_degenerate_frames(frames):
    gmm = anger.DiagonalGMM(32, 3).fit(frames, iterations=8)
    assert all(tensor.isfinite().all() for tensor in gmm.mixture)
    assert (gmm.variances > 0).all()
    assert float(gmm.weights.sum()) == pytest.approx(1)
    assert gmm.log_prob(torch.cat([frames, frames + 50])).isfinite().all()


def test_fit_applies_variance_floor():
    frames = torch.cat([make_clusters(0, 500, 2)[0], torch.full((500, 2), 9.0)])
    gmm = anger.DiagonalGMM(4, 2, variance_floor=0.01).fit(frames)
    floor = 0.01 * frames.var(0, correction=0)
    torch.testing.assert_close(gmm.variances.amin(0), floor, rtol=1e-3, atol=0)


def test_em_step_reinitialises_empty_component():
    frames = make_clusters(0)[0]
    gmm = anger.DiagonalGMM(4, 7).fit(frames)
    gmm.means[2] = 500
    for _ in range(5):
        gmm.em_step(frames)
    assert gmm.weights.min() > 0.05


def test_em_step_trains_uninitialised_model():
    frames, gmm = make_clusters(0)[0], anger.DiagonalGMM(4, 7)
    likelihoods = [gmm.em_step(frames) for _ in range(20)]
    assert likelihoods[-1] > likelihoods[1] + 2
    assert gmm.weights.min() > 0.01


def test_log_prob_gradient_matches_torch_distributions():
    frames = make_clusters(0, 20_000)[0].requires_grad_()
    gmm = anger.DiagonalGMM(4, 7).fit(frames, iterations=2)
    normal = torch.distributions.Normal(gmm.means, gmm.variances.sqrt())
    expected = (normal.log_prob(frames[:, None]).sum(2) + gmm.weights.log()).logsumexp(1)
    gradients = [torch.autograd.grad(p.sum(), frames)[0] for p in (gmm.log_prob(frames), expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_fit_ignores_default_device():
    frames, gmm = make_clusters(0)[0], anger.DiagonalGMM(4, 7)
    with torch.device("meta"):
        likelihoods = gmm.fit(frames, 3, 1e-3, subsample=True).log_prob(frames)
    assert likelihoods.isfinite().all()


def test_em_step_never_synchronises():
    # Meta tensors have no values, so anything that would make the host wait for a GPU raises.
    gmm = anger.DiagonalGMM(16, 7).to("meta")
    assert gmm.em_step(torch.empty(1000, 7, device="meta")).is_meta


@pytest.mark.parametrize("frames", [torch.zeros(0, 3), torch.zeros(9, 4), torch.ones(9, 3) / 0])
def test_fit_rejects_invalid_frames(frames):
    with pytest.raises(anger.AngerError):
        anger.DiagonalGMM(2, 3).fit(frames)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"iterations": -1}, "iterations"),
        ({"iterations": 2.5}, "iterations"),
        ({"tolerance": -1}, "tolerance"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"subsample": "no"}, "subsample"),
        ({"seed": -1}, "seed"),
        ({"kernel": "cuda"}, "kernel"),
        ({"frame_sets": [torch.zeros(5)]}, r"frame_sets\[0\]"),
        ({"frame_sets": [torch.zeros(5, 2), torch.zeros(5, 3)]}, r"\(5, 3\)"),
        ({"frame_sets": [torch.zeros(5, 2), torch.zeros(0, 2)]}, "at least one frame"),
        ({"frame_sets": [torch.zeros(5, 2), torch.zeros(5, 2) / 0]}, "frame set 1"),
    ],
)
def test_fit_gmms_rejects_invalid_arguments(arguments, message):
    with pytest.raises(anger.AngerError, match=message):
        fit_gmms(**{"frame_sets": [torch.zeros(5, 2)]} | arguments)


@pytest.mark.parametrize("options", [{}, {"subsample": True}, {"tolerance": 1e-2}], ids=str)
def test_fit_gmms_matches_separate_fits(options):
    frame_sets = [make_clusters(seed, count)[0] for seed, count in enumerate([9000, 50, 1200])]
    for frames, actual in zip(frame_sets, fit_gmms(frame_sets, 6, 12, **options), strict=True):
        expected = anger.DiagonalGMM(6, 7).fit(frames.numpy(), 12, **options)
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("components", [1, 2])
@pytest.mark.parametrize("offset", [1e4, 1e6])
def test_fit_variance_is_independent_of_offset(components, offset):
    frames = make_clusters(0, 5000, 2, components, spread=9)[0] + offset
    variances = anger.DiagonalGMM(components, 2).fit(frames).variances
    torch.testing.assert_close(variances, torch.ones(components, 2), atol=0.1, rtol=0)


def test_fit_accepts_reversed_and_read_only_arrays():
    frames = make_clusters(0, 300)[0].numpy()[::-1]
    expected = anger.DiagonalGMM(2, 7).fit(frames.copy()).means
    frames.flags.writeable = False
    assert torch.equal(anger.DiagonalGMM(2, 7).fit(frames).means, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_model_computes_in_float32_despite_16_bit_casts(dtype):
    frames = (1e-4 * make_clusters(0, 500)[0]).to(dtype)  # the variances underflow in float16
    expected = anger.DiagonalGMM(4, 7).fit(frames.float(), 3).log_prob(frames.float())
    assert torch.equal(anger.DiagonalGMM(4, 7).fit(frames, 3).to(dtype)(frames), expected)
    assert torch.equal(anger.DiagonalGMM(4, 7).to(dtype).fit(frames, 3)(frames), expected)
    with torch.autocast("cpu", dtype):
        assert torch.equal(anger.DiagonalGMM(4, 7).fit(frames, 3)(frames), expected)


def test_model_ignores_default_dtype():
    frames = make_clusters(0, 500)[0]
    expected = anger.DiagonalGMM(4, 7).fit(frames, 3)
    torch.set_default_dtype(torch.float64)
    try:
        actual = anger.DiagonalGMM(4, 7).fit(frames.double(), 3)
        densities = actual(frames.double())
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(densities.float(), expected(frames))


def test_log_prob_computes_in_float64_after_double():
    frames = make_clusters(0, 500)[0].double()
    gmm = anger.DiagonalGMM(4, 7).double().fit(frames, 3)
    expected = compute_logits(gmm.mixture, frames).logsumexp(1)
    torch.testing.assert_close(gmm(frames), expected, atol=1e-10, rtol=0)


def test_log_prob_compiles_and_exports_with_dynamic_frame_count():
    frames = make_clusters(0, 20_000)[0]
    gmm = anger.DiagonalGMM(4, 7).fit(frames, 1)
    compiled = torch.compile(gmm, fullgraph=True, dynamic=True, backend="aot_eager")
    shapes = ({0: torch.export.Dim("frames")},)
    exported = torch.export.export(gmm, (frames[:10],), dynamic_shapes=shapes).module()
    for count in (3, len(frames)):
        torch.testing.assert_close(compiled(frames[:count]), gmm(frames[:count]))
        torch.testing.assert_close(exported(frames[:count]), gmm(frames[:count]))


def test_log_prob_accepts_zero_frames():
    assert anger.DiagonalGMM(4, 7)(torch.zeros(0, 7)).shape == (0,)


@pytest.mark.parametrize("seed", range(3))
def test_methods_match_scikit_learn_with_leading_axes(seed):
    frames = make_clusters(seed, 12_000, spread=1)[0]
    gmm = anger.DiagonalGMM(5, 7).fit(frames.view(4, -1, 7), iterations=3)
    reference, values = GaussianMixture(5, covariance_type="diag"), frames.double().numpy()
    reference.weights_, reference.means_, variances = (x.double().numpy() for x in gmm.mixture)
    reference.precisions_cholesky_ = variances**-0.5
    batch = frames.view(2, 3, -1, 7)
    for name in ("predict_proba", "score_samples"):
        expected = getattr(reference, name)(values)
        expected = expected.reshape(2, 3, -1, *expected.shape[1:])
        np.testing.assert_allclose(getattr(gmm, name)(batch), expected, atol=1e-4)
    assert (gmm.predict(batch).flatten().numpy() != reference.predict(values)).sum() <= 1
    for name in ("score", "bic", "aic"):
        expected = getattr(reference, name)(values)
        assert getattr(gmm, name)(batch.numpy()) == pytest.approx(expected, rel=1e-6)
    assert gmm.log_prob(frames[0]).shape == ()


def test_sample_follows_the_mixture():
    gmm = anger.DiagonalGMM(3, 7).fit(make_clusters(0)[0], iterations=3)
    frames, components = gmm.sample(60_000, torch.Generator().manual_seed(0))
    np.testing.assert_allclose(components.bincount() / 60_000, gmm.weights, atol=0.01)
    standardised = (frames - gmm.means[components]) / gmm.variances[components].sqrt()
    np.testing.assert_allclose(standardised.mean(0), 0, atol=0.02)
    np.testing.assert_allclose(standardised.std(0), 1, atol=0.02)


def test_fit_reports_convergence():
    frames = make_clusters(0)[0]
    gmm = anger.DiagonalGMM(8, 7).fit(frames, iterations=100, tolerance=1e-3)
    assert gmm.converged_
    assert 1 < gmm.n_iter_ < 100
    assert gmm.lower_bound_ == pytest.approx(gmm.score(frames), abs=1e-4)
    gmm.fit(frames, iterations=2)
    assert (gmm.converged_, gmm.n_iter_) == (False, 2)
