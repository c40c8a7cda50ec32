"""Values that others have published for public data."""

import csv
from collections import Counter

import numpy as np
import pytest
from learning import NOW, build_bandit, build_learner, make_sample


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def fit_pastes(shared_data, **settings):
    bandit = build_bandit(levels=["batch", "cask"], **settings)
    action = "paste" if bandit.arms else 0.5
    learner = build_learner(bandit)
    rows = read_rows(shared_data / "pastes.csv")
    learner.learn(
        [make_sample(bandit, (r["batch"], r["cask"]), action, r["strength"]) for r in rows], NOW
    )
    learner.fit_prior(NOW)
    return learner, learner.predict((), [action], {}, NOW)


@pytest.mark.parametrize(
    "settings", [{"arms": ["paste"]}, {"action": {"min": 0.5, "max": 0.5}}, {}]
)
def test_the_pastes_fit_is_close_to_reml(shared_data, settings):
    learner, grand_mean = fit_pastes(shared_data, **settings)
    assert grand_mean.mean[0] == pytest.approx(60.0533, abs=1e-4)
    assert grand_mean.sd[0] == pytest.approx(0.677, abs=0.03)
    assert learner.inspect((), {}, None, NOW).noise == pytest.approx(0.8234, abs=0.02)
    if "arms" in settings:
        assert 0.8234 * learner.describe_prior().spread["batch"] == pytest.approx(1.287, rel=0.1)
        assert 0.8234 * learner.describe_prior().spread["cask"] == pytest.approx(2.9041, rel=0.05)


def test_pastes_with_the_published_spreads_has_the_published_error(shared_data):
    spread = {"root": 1, "batch": 1.0951 / 0.8234, "cask": 2.9041 / 0.8234}
    _, grand_mean = fit_pastes(shared_data, arms=["paste"], prior={"spread": spread})
    # Maximum likelihood divides the squares by 60; the posterior variance by 60 - 3.
    assert grand_mean.sd[0] * (57 / 60) ** 0.5 == pytest.approx(0.6421, abs=1e-4)


def test_cheese_is_predicted_as_well_as_by_a_mixed_model(shared_data):
    rows = read_rows(shared_data / "cheese.csv")
    prices = [float(row["PRICE"]) for row in rows]
    bandit = build_bandit(
        levels=["market", "chain"],
        action={"min": min(prices), "max": max(prices)},
        features={"display": {"min": 0, "max": 1}},
    )
    row_counts, train, test = Counter(), [], []
    for row, price in zip(rows, prices, strict=True):
        path, display = tuple(row["RETAILER"].split(" - ")), {"display": float(row["DISP"])}
        row_counts[path] += 1
        volume = np.log(float(row["VOLUME"]))
        (train if row_counts[path] <= 5 else test).append(
            make_sample(bandit, path, price, volume, features=display)
        )
    learner = build_learner(bandit)
    learner.learn(train, NOW)
    learner.fit_prior(NOW)
    errors = [
        learner.predict(row.path, [row.action], row.features, NOW).mean[0] - row.reward
        for row in test
    ]
    assert len(errors) == 5115
    assert np.sqrt(np.mean(np.square(errors))) <= 0.351
