"""Main effects: the offset that a context adds to all its arms."""

import numpy as np
import pytest
from learning import NOW, Workers, build_bandit, build_learner, make_sample, run_maintenance
from scipy.special import expit

from banditstream.state import cache
from banditstream.state.store import Shard

ARMS = list("abcd")
LEVELS = ["city", "store"]


def draw_truth(rng, city_count, store_count, main_effect_sd, arm_effect_sd=0.25):
    """Each context's f, by arm."""

    def draw_offset():
        return main_effect_sd * rng.normal() + arm_effect_sd * rng.normal(size=len(ARMS))

    truth = {(): 0.5 * rng.normal(size=len(ARMS))}
    for city in map(str, range(city_count)):
        truth[city,] = truth[()] + draw_offset()
        truth |= {(city, str(store)): truth[city,] + draw_offset() for store in range(store_count)}
    return truth


def build_samples(bandit, truth, rng, count, depths=(2,), time=NOW):
    paths = [path for path in truth if len(path) in depths]
    path_indices, arms = rng.integers(len(paths), size=count), rng.integers(len(ARMS), size=count)
    f = np.array(
        [truth[paths[path_index]][arm] for path_index, arm in zip(path_indices, arms, strict=True)]
    )
    rewards = rng.random(count) < expit(f) if bandit.reward_type == "binary" else rng.normal(f)
    rows = zip(path_indices, arms, rewards, strict=True)
    return [
        make_sample(bandit, paths[path_index], ARMS[arm], reward, time=time)
        for path_index, arm, reward in rows
    ]


def predict_curves(learner, paths):
    """(means and sds, contexts, arms)"""
    return np.array([learner.predict(path, ARMS, {}, NOW) for path in paths]).transpose(1, 0, 2)


def solve_dense_posterior(learner, samples, paths):
    """The crossed model as one Gaussian process, with the variances that the learner has found."""
    shared, *arm_variances, city, store = learner.state.model.tiers.covariances[:, 0, 0]

    def build_covariance(left, right):
        same_arm = np.equal.outer([arm for _, arm in left], [arm for _, arm in right])
        total = 1e4 * shared + arm_variances[0] * same_arm
        for depth, main_variance in ((1, city), (2, store)):
            same = [[len(a) >= depth and a[:depth] == b[:depth] for b, _ in right] for a, _ in left]
            total = total + np.array(same) * (main_variance + arm_variances[depth] * same_arm)
        return total

    observed = [(t.path, t.action) for t in samples]
    queried = [(p, arm) for p in paths for arm in ARMS]
    rewards = np.array([sample.reward for sample in samples])
    cross = build_covariance(queried, observed)
    inverse = np.linalg.inv(build_covariance(observed, observed) + np.eye(len(observed)))
    noise = rewards @ inverse @ rewards / (len(observed) - 1)
    variances = np.diag(build_covariance(queried, queried) - cross @ inverse @ cross.T) * noise
    curves = np.reshape([cross @ inverse @ rewards, np.sqrt(variances)], (2, len(paths), -1))
    return curves, noise**0.5


@pytest.mark.parametrize("depths", [(2,), (0, 1, 2)])
@pytest.mark.parametrize(("main_effect_sd", "store_count"), [(0.5, 4), (30, 4), (2, 30)])
def test_backfitting_reaches_the_dense_solution(main_effect_sd, store_count, depths):
    bandit, rng = build_bandit(arms=ARMS, levels=LEVELS), np.random.default_rng(0)
    truth, learner = draw_truth(rng, 6, store_count, main_effect_sd), build_learner(bandit)
    samples = build_samples(bandit, truth, rng, 400, depths)
    learner.learn(samples, NOW)
    learner.fit_prior(NOW)
    means, sds = predict_curves(learner, truth)
    (dense_means, dense_sds), noise = solve_dense_posterior(learner, samples, truth)
    assert np.abs((means - dense_means) / dense_sds).max() < 0.25
    assert sds == pytest.approx(dense_sds, rel=0.25)
    assert learner.inspect((), {}, None, NOW).noise == pytest.approx(noise, rel=0.01)


@pytest.mark.parametrize("reward_type", ["real", "binary"])
def test_intervals_on_arms_cover_at_every_level(reward_type):
    bandit = build_bandit(arms=ARMS, levels=LEVELS, reward_type=reward_type)
    link, covered = expit if reward_type == "binary" else np.asarray, []
    for seed in range(100):
        rng, learner = np.random.default_rng(seed), build_learner(bandit)
        truth = draw_truth(rng, 10, 3, main_effect_sd=0.4)
        for count in (100, 900):
            learner.learn(build_samples(bandit, truth, rng, count), NOW)
            learner.maintain(NOW)
            learner.maintain(NOW)
        paths = [(), ("0",), ("1", "2")]
        means, sds = predict_curves(learner, paths)
        covered.append(np.abs(link([truth[path] for path in paths]) - means) <= 1.645 * sds)
    assert np.mean(covered, axis=(0, 2)) == pytest.approx([0.9] * 3, abs=0.05)


def test_a_new_store_with_high_rewards_does_not_favour_its_first_arm():
    bandit, rng = build_bandit(arms=ARMS, levels=LEVELS), np.random.default_rng(0)
    learner = build_learner(bandit)
    learner.learn(build_samples(bandit, draw_truth(rng, 6, 4, main_effect_sd=50), rng, 2000), NOW)
    learner.fit_prior(NOW)
    before = learner.predict(("0", "new"), ARMS, {}, NOW).mean
    learner.learn([make_sample(bandit, ("0", "new"), "a", before[0] + 100)], NOW)
    after = learner.predict(("0", "new"), ARMS, {}, NOW).mean
    assert after - before == pytest.approx([100] * len(ARMS), abs=0.5)


@pytest.mark.parametrize("reward_type", ["real", "binary"])
def test_partitions_and_a_restart_agree_with_one_learner(reward_type):
    bandit = build_bandit(arms=ARMS, levels=LEVELS, reward_type=reward_type)
    rng, shard = np.random.default_rng(0), Shard()
    truth = draw_truth(rng, 6, 4, main_effect_sd=1)
    samples = build_samples(bandit, truth, rng, 3000, depths=(0, 1, 2))
    single, workers = build_learner(bandit, shard), Workers(bandit, 3, 6)
    single.learn(samples, NOW)
    run_maintenance(single)
    single.flush()
    workers.learn(samples)
    for second in range(60):
        workers.exchange(NOW + second)
    means, sds = predict_curves(single, truth)
    pooled = [workers.get_owner(path).predict(path, ARMS, {}, NOW).mean for path in truth]
    assert np.abs((pooled - means) / sds).max() < 0.5
    assert predict_curves(build_learner(bandit, shard), truth)[0] == pytest.approx(means, abs=1e-3)


def test_a_sites_main_effect_applies_to_its_untried_arms():
    bandit = build_bandit(arms=list("abcdef"), levels=["city", "site"], reward_type="binary")
    rng, learner, samples = np.random.default_rng(0), build_learner(bandit), []
    for site, site_effect in enumerate(np.linspace(-1.5, 1.5, 12)):
        for arm in "abcde" if site in (0, 11) else "abcdef":
            clicks = rng.random(200) < expit(site_effect - 1)
            samples += [
                make_sample(bandit, (str(site % 3), str(site)), arm, click) for click in clicks
            ]
    learner.learn(samples, NOW)
    learner.fit_prior(NOW)
    unseen = [learner.predict(path, ["f"], {}, NOW).mean[0] for path in [("0", "0"), ("2", "11")]]
    assert unseen == pytest.approx(expit([-2.5, 0.5]).tolist(), abs=0.05)


def test_an_inactive_city_decays_to_an_unseen_one():
    bandit, rng = build_bandit(arms=ARMS, levels=LEVELS, half_life="1h"), np.random.default_rng(0)
    truth, learner = draw_truth(rng, 4, 3, main_effect_sd=1), build_learner(bandit)
    learner.learn(build_samples(bandit, truth, rng, 400), NOW)
    active_truth = {path: f for path, f in truth.items() if path[:1] != ("0",)}
    for now in NOW + 3600 * np.arange(1, 30):
        learner.learn(build_samples(bandit, active_truth, rng, 100, time=now), now)
        run_maintenance(learner, now)
        inactive, unseen = (learner.predict((city, "0"), ARMS, {}, now) for city in ("0", "new"))
        assert (inactive.sd < 1.2 * unseen.sd).all()
    assert np.array(inactive) == pytest.approx(np.array(unseen), abs=0.02)


@pytest.mark.parametrize("starts_with_spread", [True, False])
def test_spreads_can_be_set_or_unset_at_a_restart(starts_with_spread):
    spread = {"root": 0.5, "city": 1, "store": 1}
    priors = [{"spread": spread}, {}][:: 1 if starts_with_spread else -1]
    before, after = (build_bandit(arms=ARMS, levels=LEVELS, prior=prior) for prior in priors)
    rng, shard = np.random.default_rng(0), Shard()
    truth = draw_truth(rng, 6, 4, main_effect_sd=3)
    samples = build_samples(before, truth, rng, 600)
    first, fresh = build_learner(before, shard), build_learner(after)
    for learner in (first, fresh):
        learner.learn(samples, NOW)
        learner.fit_prior(NOW)
        learner.flush()
    restarted = build_learner(after, shard)
    restarted.fit_prior(NOW)
    assert predict_curves(restarted, truth) == pytest.approx(predict_curves(fresh, truth), abs=0.05)


def test_a_full_cache_changes_no_posterior(monkeypatch):
    bandit, rng, shard = build_bandit(arms=ARMS, levels=LEVELS), np.random.default_rng(0), Shard()
    truth, learner = draw_truth(rng, 6, 4, main_effect_sd=1), build_learner(bandit, shard)
    learner.learn(build_samples(bandit, truth, rng, 600), NOW)
    learner.flush()
    monkeypatch.setattr(cache, "CACHE_BYTES", 1)
    assert predict_curves(build_learner(bandit, shard), truth) == pytest.approx(
        predict_curves(learner, truth)
    )


@pytest.mark.parametrize("reward_type", ["real", "binary"])
def test_a_level_that_no_request_names_only_widens_intervals(reward_type):
    deep = build_bandit(arms=ARMS, levels=[*LEVELS, "till"], reward_type=reward_type)
    plain = build_bandit(arms=ARMS, levels=LEVELS, reward_type=reward_type)
    rng = np.random.default_rng(0)
    truth = draw_truth(rng, 6, 4, main_effect_sd=1)
    samples, curves = build_samples(plain, truth, rng, 2000), []
    for learner in map(build_learner, (plain, deep)):
        learner.learn(samples, NOW)
        learner.fit_prior(NOW)
        curves.append(predict_curves(learner, truth))
    (means, sds), (deep_means, deep_sds) = curves
    assert np.abs((deep_means - means) / sds).max() < 0.25
    assert 0.85 < (deep_sds / sds).min() < (deep_sds / sds).max() < 1.5
