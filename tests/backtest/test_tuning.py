import tomllib

import pytest
from logs import PRICES, build_bandit, build_log, generate_arm_log, generate_price_log
from msgspec.structs import replace

from banditstream.backtest.tuning import tune
from banditstream_schemas import UserError
from banditstream_schemas.values import Duration

DAY = 1440
ARMS = build_bandit(arms=["a", "b"], half_life="8h")


def run_tuning(outcomes, bandit=ARMS):
    return tune(build_log(outcomes, bandit, evaluate_all=True), "b", bandit)


def get_switching_rates(n):
    return (0.1, 0.7) if n // (DAY // 2) % 2 else (0.7, 0.1)


def test_a_stationary_log_gets_a_long_but_finite_half_life():
    report = run_tuning(generate_arm_log(0, 4 * DAY, lambda n: (0.1, 0.7)))
    assert Duration.parse(report.half_life) >= Duration.parse("3d")
    assert Duration.parse(report.half_life) <= Duration.parse("14d")


def test_noise_does_not_shorten_a_long_half_life():
    for seed in range(3):
        report = run_tuning(
            generate_arm_log(seed, 150, lambda n: (0.3, 0.5)), build_bandit(arms=["a", "b"])
        )
        assert report.lines == ["[bandits.b]", 'half_life = "30d"']


def test_switching_rates_get_a_short_half_life_even_if_imported_at_once():
    outcomes = list(generate_arm_log(0, 4 * DAY, get_switching_rates))
    imported = [replace(o, status="observed", closed_at=outcomes[-1].closed_at) for o in outcomes]
    assert Duration.parse(run_tuning(imported).half_life) <= Duration.parse("3h")


def test_a_bad_prior_is_replaced_in_lines_that_parse():
    narrow_prior = build_bandit(**PRICES, prior={"spread": {"region": 0.001}})
    report = run_tuning(generate_price_log(0, 400), narrow_prior)
    settings = tomllib.loads("\n".join(report.lines))["bandits"]["b"]
    assert build_bandit(**PRICES, **settings).prior == report.prior
    assert report.prior.spread.get("region", 1) > 0.1


def test_a_log_with_one_time_cannot_be_tuned():
    with pytest.raises(UserError, match="share the first time"):
        run_tuning(replace(o, time=1e9) for o in generate_arm_log(0, 200, get_switching_rates))
