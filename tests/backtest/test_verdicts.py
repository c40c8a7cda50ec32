"""Small seeded versions of benchmarks/backtest_coverage.py, and the advice for `cannot tell`."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from logs import build_bandit, build_log, generate_arm_log
from markets import MARKETS, Market, evaluate_backtest, limit_range, run_trial, run_untried_trial

from banditstream.backtest.study import backtest
from banditstream.backtest.study_page import build_backtest_page
from banditstream.simulation.engine_agent import NAME, EngineAgent
from banditstream.simulation.environment import Environment
from banditstream.simulation.episode import Episode

SMALL = {"decisions": 10_000, "days": 5, "rounds": 10}


def run_small_trials(markets, seeds):
    """Those of the unchanged configuration, and those of the other candidates."""
    pairs = [run_trial(replace(MARKETS[name], **SMALL), s) for name in markets for s in seeds]
    trials = sorted(chain.from_iterable(pairs), key=lambda trial: trial.candidate != "unchanged")
    return trials[: len(pairs)], trials[len(pairs) :]


def test_default_logs_give_real_verdicts_in_most_runs():
    unchanged, changed = run_small_trials(["pricing", "bidding", "arms"], seeds=[10, 11, 12])
    assert np.mean([trial.verdict == "equivalent" for trial in unchanged]) >= 0.8
    assert np.mean([trial.verdict == "worse" for trial in changed if trial.truth < -0.1]) >= 0.6
    assert np.mean([trial.is_covered for trial in changed if trial.gain]) >= 0.8
    assert sum(trial.is_wrong for trial in unchanged + changed) <= 1


def test_lifting_a_limit_that_the_log_explored_beyond_is_better():
    market = Market(replace(MARKETS["pricing"], **SMALL), 0)
    explorer = build_bandit(
        levels=list(market.bandit.levels),
        action={"min": 5, "max": 30, "step": 0.5},
        payoff="margin",
        reward_window="12h",
        explore_share=0.5,
    )
    candidates = {"default": market.bandit, "capped": limit_range(market.bandit, max=8.0)}
    trials = evaluate_backtest(market, explorer, *market.run(explorer, 0), candidates)
    assert [(t.candidate, t.verdict) for t in trials] == [
        ("default", "better"),
        ("capped", "worse"),
    ]
    assert all(trial.is_covered for trial in trials)


def test_a_wrong_model_seldom_gives_a_wrong_verdict():
    unchanged, changed = run_small_trials(["step", "two peaks", "drift"], seeds=[11, 12])
    assert any(trial.verdict != "cannot tell" for trial in changed)
    assert sum(trial.is_wrong for trial in unchanged + changed) <= 1


@pytest.mark.parametrize("seed", [10, 11])
def test_actions_that_the_log_never_tried_get_no_verdict(seed):
    [trial] = run_untried_trial(seed, **SMALL | {"decisions": 3000})
    assert trial.verdict == "cannot tell"


def test_the_engines_own_outcomes_are_equivalent_to_its_configuration(monkeypatch):
    scenario = replace(MARKETS["pricing"], **SMALL | {"rounds": 20})
    episode, outcomes = Episode(Environment(scenario, 0), 0), []
    agent = EngineAgent(episode)
    advance = agent.engine.advance
    monkeypatch.setattr(agent.engine, "advance", lambda now: outcomes.extend(advance(now)))
    episode.run_agent(agent)
    report = backtest(build_log(outcomes, scenario.bandit), NAME, {"it": scenario.bandit})
    assert report.candidates[0].verdict == "equivalent"


def test_the_advised_logging_narrows_the_interval_enough():
    logged, only_b = build_bandit(arms=["a", "b"]), build_bandit(arms=["b"])

    def run_backtest(decisions):
        outcomes = generate_arm_log(1, decisions, lambda n: (0.5, 0.35), (0.995, 0.005))
        return backtest(build_log(outcomes, logged), "b", {"it": only_b}, learning="all")

    report = run_backtest(5000)
    [result] = report.candidates
    advice, gain, days = result.advice, result.estimates["direct"].gain, 5000 / 1440
    assert result.verdict == "cannot tell"
    assert advice.exploration.days < advice.days
    # Half of the added uniform decisions take arm b, and each loses the gain.
    expected_cost = (advice.exploration.explore_share - 0.01) / 2 * -gain.mean
    assert advice.exploration.cost == pytest.approx(expected_cost, rel=0.3)
    text = build_backtest_page(report).sections[0].parts[0]
    assert f"About {advice.days:.0f} days more" in text and "`explore_share = " in text
    longer = run_backtest(round(5000 * (1 + advice.days / days))).candidates[0]
    radius = np.ptp([getattr(longer.estimates["direct"].gain, end) for end in ("low", "high")]) / 2
    assert 0.5 < radius / abs(gain.mean) < 1.15
