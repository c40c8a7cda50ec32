import random

import numpy as np
import pytest
from logs import (
    COST,
    PRICES,
    START,
    build_bandit,
    build_log,
    build_outcome,
    compute_demand,
    generate_arm_log,
    generate_price_log,
    replay_outcomes,
)
from msgspec.structs import replace

from banditstream.backtest.log import Log
from banditstream.backtest.study import backtest
from banditstream.backtest.validation import RowValidator
from banditstream.files.log_blocks import convert_outcomes
from banditstream_schemas import UserError
from banditstream_schemas.samples import build_sample

ARMS = build_bandit(arms=["a", "b"])


def run_backtest(outcomes, logged=ARMS, candidate=None, **options):
    log = build_log(outcomes, logged)
    return backtest(log, "b", {"it": candidate or logged}, **options)


def get_headline(report):
    return report.candidates[0].estimates[report.headline]


def build_stationary_log(decision_count, **options):
    return list(generate_arm_log(0, decision_count, lambda n: (0.2, 0.6), **options))


@pytest.mark.parametrize("learning", ["matched", "all"])
def test_no_future_reward_leaks_into_a_decision(learning):
    delays = np.random.default_rng(0).uniform(0, 6000, 400).tolist()
    delayed = [
        replace(o, closed_at=o.time + d)
        for o, d in zip(build_stationary_log(400), delays, strict=True)
    ]
    cutoff = START + 200 * 60
    # Decisions from long before that moment are among those whose rewards are flipped.
    flipped = [
        replace(o, reward=1 - o.reward, payoff=1 - o.payoff) if o.closed_at >= cutoff else o
        for o in delayed
    ]

    def compute_terms(outcomes):
        _, steps = replay_outcomes(outcomes, ARMS, learning)
        return np.concatenate([np.c_[s.weights, s.distribution.payoffs] for s in steps])

    original_terms, flipped_terms = compute_terms(delayed), compute_terms(flipped)
    assert (original_terms[:201] == flipped_terms[:201]).all()
    assert (original_terms[210:] != flipped_terms[210:]).any()


def test_results_depend_on_the_seed_and_not_on_row_order():
    outcomes = build_stationary_log(300)
    shuffled = random.Random(0).sample(outcomes, len(outcomes))
    assert run_backtest(outcomes) == run_backtest(shuffled) != run_backtest(outcomes, seed=1)


@pytest.mark.parametrize("learning", ["simulated", "matched"])
def test_a_learning_candidate_finds_the_better_arm(learning):
    report = run_backtest(build_stationary_log(3000), learning=learning)
    assert report.candidates[0].verdict == "better"
    assert get_headline(report).value.mean == pytest.approx(0.6, abs=0.04)
    frequencies = {
        frequency.action: frequency.candidate for frequency in report.candidates[0].actions
    }
    assert frequencies["b"] > 0.9


def test_a_candidate_learns_only_from_actions_that_it_would_have_taken():
    outcomes = [replace(o, allowed=["a"]) for o in build_stationary_log(300)]

    def compute_sd_of_b(learning):
        candidate, _ = replay_outcomes(outcomes, ARMS, learning)
        return candidate.learner.predict((), ["b"], {}, outcomes[-1].time).sd[0]

    assert compute_sd_of_b("all") < 0.06 < 0.1 < compute_sd_of_b("matched")


def test_a_frozen_candidate_misses_a_later_change():
    outcomes = list(generate_arm_log(0, 3000, lambda n: (0.2, 0.6) if n < 1500 else (0.6, 0.2)))
    short_half_life = build_bandit(arms=["a", "b"], half_life="1h")
    options = {"candidate": short_half_life, "start": START + 1500 * 60}
    assert get_headline(run_backtest(outcomes, learning="frozen", **options)).verdict == "worse"
    assert get_headline(run_backtest(outcomes, learning="all", **options)).verdict == "better"


def test_every_interval_of_a_frozen_candidate_covers_its_true_value():
    bandit, covered = build_bandit(**PRICES), []
    for seed in range(5):
        outcomes = list(generate_price_log(seed, 4000))
        [result] = run_backtest(outcomes, bandit, learning="frozen").candidates
        _, steps = replay_outcomes(outcomes, bandit, "frozen", outcomes[2000].time)
        true_value = np.mean(
            [
                (price - COST) * compute_demand(region, price)
                for step in steps
                for region, price in zip(step.rows["group"], step.actions, strict=True)
            ]
        )
        assert result.verdict == "better"
        covered += [e.value.low <= true_value <= e.value.high for e in result.estimates.values()]
    assert np.mean(covered) >= 0.9


def test_a_simulated_candidate_learns_after_its_own_reward_window():
    long_window = build_bandit(arms=["a", "b"], reward_window="25h", missing_reward="skip")
    report = run_backtest(build_stationary_log(3000), candidate=long_window)
    # It has no rewards for the first 1,500 decisions, and then chooses the better arm.
    assert get_headline(report).value.mean == pytest.approx((0.4 + 0.6) / 2, abs=0.03)


@pytest.mark.parametrize("delay", [0, 3600])
def test_a_step_trains_on_the_rewards_that_close_at_its_time_except_its_own(delay):
    times = np.repeat([0, 3600], 20).tolist()
    outcomes = [build_outcome(time, "a", 1.0, closed_at=START + time + delay) for time in times]
    steps = build_log(outcomes, ARMS).iterate_steps(START)
    assert [sum(map(len, step.training_blocks)) for step in steps] == [0, 20]


def test_decisions_with_one_time_end_a_step():
    outcomes = [build_outcome(n // 25 * 3600, "a", 1.0) for n in range(100)]
    assert [len(s.evaluation_rows) for s in build_log(outcomes, ARMS).iterate_steps(START)] == [
        25
    ] * 4


def test_a_propensity_is_never_applied_to_another_action():
    """`applied_action` is arm a, which pays, also when arm b is drawn."""
    outcomes = [
        build_outcome(60 * n, "ab"[n % 2], 1.0, 0.5, applied_action="a") for n in range(400)
    ]
    report = run_backtest(outcomes, candidate=build_bandit(arms=["a", "b"], policy="uniform"))
    ips_estimate = report.candidates[0].estimates["inverse propensity"]
    assert (ips_estimate.value.mean, ips_estimate.unsupported) == pytest.approx((0.5, 0.5))
    assert ips_estimate.verdict == "cannot tell"
    assert "200 decisions had another action applied" in report.notes[0]


def test_an_arm_or_a_price_that_the_log_never_had_has_no_support():
    with_new_arm = build_bandit(arms=["b", "c"], policy="uniform")
    assert (
        "no support"
        in get_headline(run_backtest(build_stationary_log(600), candidate=with_new_arm)).doubt
    )
    stepped = build_bandit(**PRICES | {"action": {"min": 5, "max": 30, "step": 1}})
    constant_price_log = [
        replace(o, action=9.0, applied_action=9.0) for o in generate_price_log(0, 100)
    ]
    estimates = (
        run_backtest(constant_price_log, stepped, build_bandit(**PRICES)).candidates[0].estimates
    )
    assert all("no support for 100%" in estimate.doubt for estimate in estimates.values())


def test_a_candidate_may_have_fewer_levels():
    without_levels = build_bandit(**PRICES | {"levels": []})
    report = run_backtest(
        generate_price_log(0, 1000), build_bandit(**PRICES), without_levels, learning="frozen"
    )
    assert get_headline(report).unsupported == 0
    assert set(report.candidates[0].by_level) == {"east", "west"}


def test_only_the_policys_shown_decisions_are_scored():
    unscored_outcomes = [
        build_outcome(1, "a", 1.0, source="holdout"),
        build_outcome(2, "a", None, status="shadow"),
        build_outcome(3, "a", None, status="skipped"),
        build_outcome(4, "a", 1.0, None, status="observed", source=None),
    ]
    report = run_backtest(build_stationary_log(100) + unscored_outcomes)
    assert report.decisions == 100
    assert sum(report.outcomes.values()) == 104
    with pytest.raises(UserError, match="Imported history teaches but is not scored"):
        run_backtest(unscored_outcomes)


def test_a_candidate_without_a_verdict_ranks_between_better_and_worse():
    arms = {"worse": ["a"], "unknown": ["c"], "better": ["b"]}
    candidates = {name: build_bandit(arms=arm_names) for name, arm_names in arms.items()}
    report = backtest(
        build_log(build_stationary_log(600), ARMS), "b", candidates, learning="frozen"
    )
    assert [result.name for result in report.candidates] == ["better", "unknown", "worse"]


def test_a_candidate_that_rejects_every_request_reports_the_error():
    with_feature = build_bandit(arms=["a", "b"], features={"age": {"min": 0, "max": 99}})
    with pytest.raises(UserError, match=r"reject every logged request.*`age`"):
        run_backtest(build_stationary_log(20), candidate=with_feature)


def test_decisions_without_a_propensity_are_not_scored_if_a_later_block_has_one():
    outcomes = build_stationary_log(60)
    blocks = [[replace(o, propensity=None) for o in outcomes[:20]], [], outcomes[20:]]
    log = Log([convert_outcomes(ARMS, block) for block in blocks], ARMS)
    report = backtest(log, "b", {"it": ARMS})
    assert (report.decisions, report.start) == (40, outcomes[20].time)


def test_actions_of_another_type_are_counted_and_skipped():
    report = run_backtest([build_outcome(0, 9.5, 1.0), *build_stationary_log(40)])
    assert report.outcomes == {"another action type": 1, "decided": 40}


def test_a_candidates_samples_equal_the_services():
    bandit = build_bandit(
        levels=["region"],
        crossed=[["product"]],
        action={"min": 0.5, "max": 2, "relative": True},
        features={"age": {"min": 0, "max": 99}},
        reward_type="count",
    )
    request = {
        "context": {"region": "east", "product": "tea", "store": "unused"},
        "features": {"age": 7.0, "unused": 1.0},
        "reference": 10.0,
    }
    valid = [build_outcome(0, 9.0, 2.0, applied_action=8.0, exposure=3.0, **request)]
    invalid = [build_outcome(1, 9.0, 0.5, **request), build_outcome(2, 9.0, 1.0)]
    (step,) = build_log(valid + invalid, bandit).iterate_steps(START)
    samples = RowValidator("b", bandit).build_samples(step.evaluation_rows)
    assert samples == [build_sample(bandit, valid[0])]


def test_a_request_that_the_service_could_not_decode_is_rejected():
    report = run_backtest(
        [build_outcome(0, "a", 1.0, 0.5, allowed=["a" * 300]), *build_stationary_log(40)]
    )
    assert "would reject 1 requests: `allowed[0]`" in report.notes[0]
