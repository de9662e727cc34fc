import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from anger.models.backends.lda import LDA
from anger.models.backends.logistic import Logistic
from anger.models.backends.selection import IncrementalLDA, LabelledVectors, select_features
from anger.models.logistic_regression import fit_logistic_regression


def generate_vectors(seed, count=600):
    """Correlated features, of which only 3 and 7 separate the classes."""
    rng = np.random.default_rng(seed)
    labels = rng.random(count) < 0.2
    vectors = rng.normal(size=(count, 10)) + 0.3 * rng.normal(size=(count, 1))
    vectors[:, [3, 7]] += labels[:, None] * [2.5, 1.5]
    return LabelledVectors(torch.tensor(vectors), torch.tensor(labels))


def fit_and_score(backend, vectors, labels, references=None):
    inputs = vectors.float(), torch.ones(len(labels), dtype=torch.long)
    is_even = torch.arange(len(labels)) % 2 == 0
    backend.fit(*inputs, labels, torch.ones(len(labels)), lambda: is_even, references)
    return backend(*inputs, references)


def test_incremental_lda_matches_scikit_learn_at_each_step():
    data, order = generate_vectors(0), [4, 3, 9, 7, 0]
    lda = IncrementalLDA(data, shrinkage=0)
    for count, feature in enumerate(order, start=1):
        reference = LinearDiscriminantAnalysis(solver="lsqr", priors=[0.5, 0.5])
        reference.fit(data.vectors[:, order[:count]].numpy(), data.labels.numpy())
        np.testing.assert_allclose(lda.add_feature(feature)[order[:count]], reference.coef_[0])
        assert float(-lda.weights @ lda.midpoint) == pytest.approx(reference.intercept_[0])


def test_logistic_regression_matches_scikit_learn():
    (vectors, labels), weights = generate_vectors(0), torch.linspace(0.5, 1.5, 600).double()
    reference = LogisticRegression(alpha=0.01 * float(weights.sum()), tol=1e-10)
    reference.fit(vectors.numpy(), labels.numpy(), weights.numpy())
    actual = fit_logistic_regression(vectors, labels, weights, penalty=0.01, tolerance=1e-8)
    np.testing.assert_allclose(actual[0], reference.coef_[0], atol=1e-5)
    np.testing.assert_allclose(actual[1], reference.intercept_[0], atol=1e-5)


def test_feature_that_varies_by_rounding_gets_no_weight():
    (vectors, labels), backend = generate_vectors(0), Logistic(10)
    vectors[:, 3] *= 1e-7
    fit_and_score(backend, vectors, labels)
    assert backend.weights[3] == 0 < backend.weights[7]


def test_logistic_score_is_bounded_outside_the_training_range():
    (vectors, labels), backend = generate_vectors(0), Logistic(10)
    vectors[:, 0] *= 1e-3
    scores = fit_and_score(backend, vectors, labels)
    vectors[:, 0] += 1
    shifted_scores = backend(vectors.float(), torch.ones(600, dtype=torch.long))
    assert (shifted_scores - scores).abs().max() < 2


def test_select_features_ranks_informative_features_first():
    ranking, count = select_features(generate_vectors(1, 3000), generate_vectors(2, 3000), 0)
    assert ranking[:2] == [3, 7]
    assert count >= 2


def test_lda_tolerates_constant_and_duplicate_features():
    (vectors, labels), lda = generate_vectors(0), LDA(13)
    constants = torch.tensor([0, 0.1]).expand(600, 2)
    vectors = torch.cat([vectors * 100 + 500, constants, vectors[:, 3:4]], dim=1)
    scores = fit_and_score(lda, vectors, labels)
    assert ((scores > 0) == labels).float().mean() > 0.88
    row = int(lda.selected) - 1
    nested_scores = vectors @ lda.nested_weights[row].double() + lda.nested_biases[row]
    np.testing.assert_allclose(nested_scores, scores, atol=1e-2)


def test_reference_removes_the_speaker_offset():
    vectors, labels = generate_vectors(0)
    offsets = 30 * torch.randn(600, 10, generator=torch.Generator().manual_seed(0))
    references = offsets, torch.ones(600, dtype=torch.long)
    scores = fit_and_score(LDA(10), vectors + offsets, labels, references)
    np.testing.assert_allclose(scores, fit_and_score(LDA(10), vectors, labels), atol=1e-2)


def test_missing_reference_is_replaced_by_the_mean_reference():
    backend = Logistic(1)
    backend.mean_reference.fill_(10)
    references = torch.tensor([[3.0]]), torch.tensor([0, 1])
    vectors = backend.compute_vectors(torch.zeros(2, 1), torch.tensor([1, 1]), references)
    assert vectors.tolist() == [[-10], [-3]]


@pytest.mark.parametrize(
    ("pooling", "expected"), [("mean_std", [[2, 1], [5, 0]]), ("endpoints", [[-2], [5]])]
)
def test_pooling_reduces_the_frames_of_each_utterance(pooling, expected):
    frames, frame_counts = torch.tensor([[1.0], [3], [5]]), torch.tensor([2, 1])
    vectors = Logistic(1, pooling=pooling).compute_vectors(frames, frame_counts)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


def test_multinomial_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(4, size=300), rng.uniform(0.5, 2, 300)
    vectors = rng.normal(size=(300, 6)) + rng.normal(size=(4, 6))[labels]
    arguments = map(torch.tensor, (vectors, labels, weights))
    slopes, bias = fit_logistic_regression(*arguments, penalty=0.01, tolerance=1e-8, classes=4)
    reference = LogisticRegression(alpha=0.01 * weights.sum(), tol=1e-8).fit(
        vectors, labels, weights
    )
    actual = (torch.tensor(vectors).inner(slopes) + bias).softmax(1)
    np.testing.assert_allclose(actual, reference.predict_proba(vectors), atol=1e-4)
