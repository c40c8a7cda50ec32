from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs
from scipy import stats

from banditstream.simulation import SCENARIOS, Environment, Episode
from banditstream.simulation.baselines import BASELINES
from banditstream.simulation.coverage import Coverage, compute_coverage
from banditstream.simulation.engine_agent import NAME, EngineAgent
from banditstream.simulation.study import ENGINE_LABEL, estimate_mean, run_study
from banditstream_schemas.values import Duration


@pytest.mark.parametrize("name", sorted(set(SCENARIOS) - {"coins"}))
def test_the_engine_learns_every_scenario(name):
    scenario = replace(SCENARIOS[name], rounds=10, decisions=SCENARIOS[name].decisions // 2)
    episode = Episode(Environment(scenario, 0), 0)
    engine_regret, uniform = (
        episode.run_agent(factory(episode)) for factory in (EngineAgent, BASELINES["uniform"])
    )
    assert engine_regret.loss[-2:].sum() < 0.5 * uniform.loss[-2:].sum()


@pytest.mark.parametrize("name", ["pricing", "dosing"])
def test_the_engine_receives_every_reward_and_none_early(name):
    episode = Episode(
        Environment(replace(SCENARIOS[name], decisions=300, rounds=30, days=14), 0), 0
    )
    matches = []

    class RecordingAgent(EngineAgent):
        def learn(self, batch, actions, rewards, now):
            outcomes, advance = [], self.engine.advance
            self.engine.advance = lambda now: outcomes.extend(advance(now))
            super().learn(batch, actions, rewards, now)
            self.engine.advance = advance
            matches.append(sorted(item.reward for item in outcomes) == sorted(rewards))

    episode.run_agent(RecordingAgent(episode))
    assert matches == [True] * (len(episode.rounds) - episode.delay_rounds)


@pytest.mark.parametrize(("extreme", "spread"), [("no-pooling", 0.05), ("full-pooling", 1.5)])
def test_each_extreme_of_pooling_loses_where_it_is_wrong(extreme, spread):
    changes = {
        "child_counts": (2, 4),
        "effect_sds": (0.6, 0, spread),
        "decisions": 600,
        "rounds": 12,
    }
    episode = Episode(Environment(replace(SCENARIOS["provisioning"], **changes), 0), 0)
    engine_regret, baseline_regret = (
        episode.run_agent(factory(episode)) for factory in (EngineAgent, BASELINES[extreme])
    )
    assert engine_regret.loss[4:].sum() < 0.8 * baseline_regret.loss[4:].sum()


def test_after_a_sudden_change_decay_finds_the_new_optimum_sooner():
    changes = {"change": "sudden", "child_counts": (1, 1), "effect_sds": (1, 0, 0), "rounds": 32}
    scenario = replace(SCENARIOS["provisioning"], **changes)
    late_losses = np.zeros(2)
    for seed in range(2):
        episode = Episode(Environment(scenario, seed), seed)
        for index, half_life in enumerate(["2d", "never"]):
            half_life = Duration.parse(half_life)
            bandit = structs.replace(scenario.bandit, half_life=half_life)
            late_losses[index] += episode.run_agent(EngineAgent(episode, bandit)).loss[20:].sum()
    assert late_losses[0] < 0.5 * late_losses[1]


def test_regret_varies_less_in_one_environment_than_over_the_prior():
    scenario = replace(SCENARIOS["arms"], decisions=400, rounds=2)
    results = run_study(scenario, ["uniform"], runs=6, seed=3)
    one_environment, over_prior = results.one_truth["uniform"], results.over_prior["uniform"]
    assert (
        0
        < one_environment.share.high - one_environment.share.low
        < 0.3 * (over_prior.share.high - over_prior.share.low)
    )
    gap = over_prior.share.mean - results.over_prior[ENGINE_LABEL].share.mean
    assert over_prior.share_above_ours.mean == pytest.approx(gap)
    assert results.decisions == [200, 400]


def test_an_estimate_is_students_interval():
    runs = [1.0, 5.0, 2.5, 9.0]
    interval = stats.ttest_1samp(runs, 0).confidence_interval()
    assert (estimate_mean(runs).low, estimate_mean(runs).high) == pytest.approx(interval)


@pytest.mark.parametrize(("error", "fraction"), [(1.6, 1.0), (1.7, 0.0)])
def test_coverage_counts_true_values_within_a_90_percent_interval(error, fraction):
    environment = Environment(replace(SCENARIOS["pricing"], decisions=10), 0)

    def predict(bandit, context, actions, features, now, arm_features):
        assert bandit == NAME
        truth = environment.compute_true_curve(
            tuple(context.values()), np.array(actions), np.empty(0), 0
        )
        return SimpleNamespace(mean=truth + 4 * error, sd=4)

    coverage = compute_coverage(SimpleNamespace(predict=predict), Episode(environment, 0))
    assert coverage == Coverage(fraction, fraction, fraction)
