"""Shops with an action range, whose curves shift from day to day."""

import numpy as np
from learning import NOW, build_bandit, build_learner, make_sample
from scipy.special import expit, logit

DAY = 86_400
SHOPS = [(f"shop {number}",) for number in range(8)]
SHOP_LEVELS = np.linspace(-0.7, 0.7, len(SHOPS))
# By reward type: a sampler given the latent value f, and the link from the mean to f.
REWARD_TYPES = {
    "real": (lambda f, rng: 5000 + 100 * rng.normal(f), lambda mean: (mean - 5000) / 100),
    "positive": (lambda f, rng: np.exp(rng.normal(f) - 0.5), np.log),
    "binary": (lambda f, rng: rng.random(len(f)) < expit(f), logit),
    "count": (lambda f, rng: rng.poisson(np.exp(f)), np.log),
}


def build_shop_bandit(**settings):
    return build_bandit(**{"levels": ["shop"], "half_life": "30d"} | settings)


def simulate_days(
    bandit, learn, level_shifts, draw_rewards=REWARD_TYPES["real"][0], size=600, start=0
):
    """One day for each level shift, a scalar or one value per shop. Returns the last time."""
    rng = np.random.default_rng(0)
    for day, level_shift in enumerate(level_shifts, start):
        now, shop_indices = NOW + day * DAY, rng.integers(len(SHOPS), size=size)
        rewards = draw_rewards((SHOP_LEVELS + level_shift)[shop_indices], rng)
        actions = rng.random(size).tolist()
        features = [{"x": x} if bandit.features else {} for x in rng.choice(["a", "b"], size)]
        draws = zip(shop_indices, actions, rewards, features, strict=True)
        learn(
            [make_sample(bandit, SHOPS[s], a, r, features=x, time=now) for s, a, r, x in draws], now
        )
    return now


def build_learn_callback(learner):
    def learn(samples, now):
        learner.learn(samples, now)
        for _ in range(3):
            learner.maintain(now)

    return learn


def predict_levels(get_learner, now, reward_type="real"):
    curves = [get_learner(shop).predict(shop, [0.2, 0.5, 0.8], {"x": "a"}, now) for shop in SHOPS]
    return np.array([REWARD_TYPES[reward_type][1](curve.mean).mean() for curve in curves])


def compute_level_errors(level_shifts, reward_type="real", **settings):
    bandit = build_shop_bandit(reward_type=reward_type, **settings)
    learner = build_learner(bandit)
    now = simulate_days(
        bandit, build_learn_callback(learner), level_shifts, REWARD_TYPES[reward_type][0]
    )
    levels = predict_levels(lambda _: learner, now, reward_type)
    return levels - SHOP_LEVELS - level_shifts[-1], learner, now


def get_total_weight(learner, now):
    return learner.inspect((), None, None, now).own_evidence
