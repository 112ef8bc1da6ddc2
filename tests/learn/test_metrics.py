import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, minimize

from tensorret.core.errors import TensorretError
from tensorret.learn.metrics import Descent, learn_dissimilarity, learn_similarity

PAIRS, WIDTH = 12, 6


def solve(differences, margin, cost, sign, centre, lowest=0):
    """Either problem as a quadratic programme with slack variables, by SciPy. A `sign` of 1 is Eq. 3."""
    result = minimize(
        lambda x: ((x[:WIDTH] - centre) ** 2).sum() / 2 + cost * x[WIDTH:].sum(),
        np.ones(WIDTH + PAIRS),
        method="SLSQP",
        bounds=[(lowest, None)] * WIDTH + [(0, None)] * PAIRS,
        constraints=LinearConstraint(np.hstack([sign * differences, np.eye(PAIRS)]), sign * margin),
        options={"ftol": 1e-10, "maxiter": 500},
    )
    assert result.success
    return result.x[:WIDTH], result.fun


@pytest.fixture
def differences():
    return np.random.default_rng(0).random((PAIRS, WIDTH)) * [4, 1, 1, 0.5, 0.2, 0]


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_v_reaches_the_optimum_where_the_bound_is_active(differences, device, optimiser):
    assert solve(differences, 0.3, 0.1, -1, 1, lowest=None)[0].min() < -0.02
    expected, loss = solve(differences, 0.3, 0.1, -1, 1)
    descent = Descent(optimiser=optimiser, steps=1000)
    metric = learn_similarity(torch.tensor(differences, device=device), 0.3, 0.1, descent)
    np.testing.assert_allclose(metric.weights.cpu(), expected, atol=0.01)
    assert metric.weights.min() == 0
    assert float(metric.losses[-1]) == pytest.approx(loss, rel=2e-3)


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_w_reaches_the_optimum_where_the_bound_is_active(differences, device, optimiser):
    # On true squares the optimum of Eq. 3 is never negative, so only a signed column can bind.
    differences[:, 2] *= -1
    assert solve(differences, 2, 0.2, 1, 0, lowest=None)[0].min() < -0.02
    expected, loss = solve(differences, 2, 0.2, 1, 0)
    descent = Descent(optimiser=optimiser, steps=1000)
    metric = learn_dissimilarity(torch.tensor(differences, device=device), 2, 0.2, descent)
    np.testing.assert_allclose(metric.weights.cpu(), expected, atol=0.01)
    assert metric.weights.min() == 0
    assert float(metric.losses[-1]) == pytest.approx(loss, rel=2e-3)


def test_a_warm_start_ends_at_the_same_optimum(differences):
    pairs = torch.tensor(differences)
    earlier = learn_dissimilarity(pairs[:10], 2, 0.2).weights
    with torch.inference_mode():
        warm = learn_dissimilarity(pairs, 2, 0.2, start=earlier)
    np.testing.assert_allclose(warm.weights, solve(differences, 2, 0.2, 1, 0)[0], atol=0.01)
    assert warm.losses[0] < learn_dissimilarity(pairs, 2, 0.2).losses[0]


def test_a_rate_of_zero_is_refused():
    with pytest.raises(TensorretError, match="learning_rate"):
        Descent(learning_rate=0)
