"""Logs of decisions whose true values are known."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from banditstream.backtest.candidate import Candidate
from banditstream.backtest.direct import DirectEstimator
from banditstream.backtest.lift import compare_groups
from banditstream.backtest.log import Log
from banditstream.backtest.replay import replay
from banditstream.backtest.reward_model.model import RewardModel
from banditstream.backtest.scored_sample import ScoredSample
from banditstream.backtest.tally import Scores
from banditstream.backtest.validation import RowValidator
from banditstream.files.log_blocks import convert_outcomes, decode_request
from banditstream_schemas import Config, Outcome

START = 1_790_000_000.0


def build_bandit(**settings):
    defaults = {"reward_type": "binary", "reward_window": "1m"}
    return Config.from_dict({"bandits": {"b": defaults | settings}}).bandits["b"]


def build_outcome(time, action, reward, propensity=1.0, **fields):
    """A decision of bandit `b`, made `time` seconds after START and closed a minute later."""
    defaults = {
        "bandit": "b",
        "id": str(time),
        "decision_id": str(time),
        "action": action,
        "applied_action": action,
        "propensity": propensity,
        "source": "policy",
        "holdout": 0.0,
        "reward": reward,
        "exposure": None,
        "payoff": reward,
        "time": START + time,
        "closed_at": START + time + 60,
        "config_version": "v",
        "status": "rewarded",
    }
    return Outcome(**defaults | fields)


def build_log(outcomes, bandit, **options):
    return Log([convert_outcomes(bandit, list(outcomes))], bandit, **options)


@dataclass
class Scenario:
    """A logging and a target policy over actions that pay `unit_payoffs` at `rates`."""

    logging: np.ndarray
    target: np.ndarray
    rates: np.ndarray
    unit_payoffs: np.ndarray
    decisions: int
    verdict: str | None
    tail: float = 0.0

    @property
    def truth(self):
        return self.target @ (self.rates * self.unit_payoffs)

    def draw_scores(self, seed):
        rng, n = np.random.default_rng(seed), self.decisions
        actions = rng.choice(len(self.rates), n, p=self.logging)
        payoffs = (rng.random(n) < self.rates[actions]) * self.unit_payoffs[actions]
        payoffs *= rng.lognormal(-(self.tail**2) / 2, self.tail, n)
        model = self.rates * self.unit_payoffs * rng.uniform(0.5, 1.5, len(self.rates))
        weights = (self.target / self.logging)[actions]
        direct = np.full(n, self.target @ model)
        return Scores(payoffs, weights, direct, model[actions], np.zeros(n), 1 - rng.random(n))


def _build_epsilon_greedy(greedy_action, fraction, action_count=10):
    return fraction * (np.arange(action_count) == greedy_action) + (1 - fraction) / action_count


def _build_gaussian_policy(price, width):
    density = np.exp(-0.5 * ((_PRICES - price) / width) ** 2)
    return 0.99 * density / density.sum() + 0.01 / len(density)


_PRICES = np.linspace(5, 30, 51)
_DEMAND = 1 / (1 + np.exp((_PRICES - 14) / 3)), _PRICES - 4
_RARE_DEMAND = _DEMAND[0] / 10, _DEMAND[1]
_CLICKS = np.linspace(0.1, 0.5, 10), np.ones(10)
_SALES = np.linspace(0.05, 0.06, 10), np.ones(10)
_UNIFORM, _UNIFORM_PRICES = _build_epsilon_greedy(0, 0), _build_epsilon_greedy(0, 0, 51)
_NEAR_LOGGING = 0.9 * _build_epsilon_greedy(0, 1) + 0.1 * _build_epsilon_greedy(9, 1)

SCENARIOS = {
    "arms, best": Scenario(_UNIFORM, _build_epsilon_greedy(9, 0.99), *_CLICKS, 5000, "better"),
    "arms, worst": Scenario(_UNIFORM, _build_epsilon_greedy(0, 0.99), *_CLICKS, 5000, "worse"),
    "arms, heavy tail": Scenario(
        _UNIFORM, _build_epsilon_greedy(9, 0.99), *_CLICKS, 5000, None, tail=1.5
    ),
    "prices, best": Scenario(
        _UNIFORM_PRICES, _build_gaussian_policy(14, 1.5), *_DEMAND, 5000, "better"
    ),
    "prices, dear": Scenario(
        _UNIFORM_PRICES, _build_gaussian_policy(28, 1.5), *_DEMAND, 5000, "worse"
    ),
    "converged, another arm": Scenario(
        _build_epsilon_greedy(0, 0.99), _build_epsilon_greedy(9, 0.99), *_SALES, 4000, "cannot tell"
    ),
    "converged, a tenth elsewhere": Scenario(
        _build_epsilon_greedy(0, 0.99), _NEAR_LOGGING, *_SALES, 20_000, None
    ),
    "converged, dearer prices": Scenario(
        _build_gaussian_policy(13, 0.5),
        _build_gaussian_policy(15, 1),
        *_RARE_DEMAND,
        20_000,
        "cannot tell",
    ),
}


LIFT_SCENARIOS = {
    "stores": {"unit_count": 150, "mean_visits": 50, "rate": 0.1, "has_new_units": False},
    "40 stores": {"unit_count": 40, "mean_visits": 200, "rate": 0.1, "has_new_units": False},
    "shoppers": {"unit_count": 300, "mean_visits": 1, "rate": 0.02, "has_new_units": True},
}


def draw_daily_aggregates(seed, unit_count, mean_visits, rate, has_new_units):
    """Thirty days of a policy that equals the baseline, in a rising market, ramped on day 10."""
    rng = np.random.default_rng(seed)
    day = np.repeat(np.arange(30), unit_count)
    unit = np.arange(30 * unit_count) if has_new_units else np.tile(np.arange(unit_count), 30)
    rank, size, affinity = rng.random((3, 30 * unit_count))[:, unit]
    decisions = 1 + rng.poisson(mean_visits * -np.log(size))
    payoff = rng.binomial(decisions, rate * 2 * affinity * (1 + day / 30)) * 9.5
    fraction = np.where(day < 10, 0.9, 0.1)
    columns = {
        "unit": unit,
        "holdout": fraction,
        "in_holdout": rank < fraction,
        "decisions": decisions,
    }
    return pl.DataFrame(columns | {"payoff": payoff, "day": day})


def detects_difference(aggregates):
    analyses = (compare_groups(aggregates.filter(pl.col("day") <= day)) for day in range(30))
    return any(analysis.verdict != "cannot tell" for analysis in analyses)


def estimate_open_bandit_target(directory):
    """By position and item: the probability that the men's campaign's Thompson policy shows it."""
    text = (directory / "obd_prior_bts.yaml").read_text()
    men = re.search(r"^men:\n((?: .*\n?)+)", text, re.MULTILINE)[1]
    alpha, beta = np.array(re.findall(r"- ([\d.]+)", men), dtype=float).reshape(2, -1)
    draws = np.random.default_rng(0).beta(alpha, beta, (100_000, len(alpha)))
    ranked = np.argsort(-draws)[:, :3]
    return np.array([np.bincount(items, minlength=len(alpha)) for items in ranked.T]) / len(draws)


def count_open_bandit_actions(log):
    """By position and item: the fraction of impressions. It is the logging policy, on average."""
    counts = np.zeros((3, 34))
    np.add.at(counts, (log["position"].to_numpy() - 1, log["item_id"].to_numpy()), 1)
    return counts / counts.sum(axis=1, keepdims=True)


def estimate_open_bandit_value(log, target):
    """The direct estimate, from the frame `log`, of the policy with the table `target`."""
    bandit, rng = build_bandit(arms=list(map(str, range(34)))), np.random.default_rng(0)
    times = log["timestamp"].str.to_datetime(time_zone="UTC").dt.epoch("ms") / 1000 - START
    columns = log.select("item_id", "click", "propensity_score", pl.col("position") - 1)
    outcomes = [
        build_outcome(time, str(item), float(click), propensity, position=position)
        for time, (item, click, propensity, position) in zip(times, columns.rows(), strict=True)
    ]
    sorted_log = build_log(outcomes, bandit)
    sample = ScoredSample(sorted_log, RewardModel(sorted_log, [], 0), -np.inf, 0)
    positions = [decode_request(request).count - 1 for request in sample.rows["request"]]
    actions = np.array([rng.choice(bandit.arms, p=target[index]) for index in positions], object)
    estimator = DirectEstimator(sample)
    estimator.add_run(actions, np.ones(len(actions), bool))
    return estimator.compute_estimate().value


PRICES = {"levels": ["region"], "action": {"min": 5, "max": 30}, "payoff": "margin"}
REGIONS = {"east": 12, "west": 18}
COST = 4.0


def compute_demand(region, price):
    return 1 / (1 + np.exp((price - REGIONS[region]) / 3))


def generate_price_log(seed, decision_count):
    """Prices drawn uniformly from 5 to 30, one decision a minute."""
    rng = np.random.default_rng(seed)
    regions = rng.choice(list(REGIONS), decision_count).tolist()
    prices = rng.uniform(5, 30, decision_count).tolist()
    uniform_samples = rng.random(decision_count)
    for n, (region, price, uniform_sample) in enumerate(
        zip(regions, prices, uniform_samples, strict=True)
    ):
        sold = float(uniform_sample < compute_demand(region, price))
        request = {"context": {"region": region}, "cost": COST}
        yield build_outcome(60 * n, price, sold, 1 / 25, payoff=(price - COST) * sold, **request)


def generate_arm_log(seed, decision_count, get_rates, probabilities=(0.5, 0.5)):
    """Arms a and b, one decision a minute. `get_rates` gives their rates at a decision's number."""
    rng = np.random.default_rng(seed)
    arms = rng.choice(2, decision_count, p=probabilities)
    uniform_samples = rng.random(decision_count)
    for n, arm in enumerate(arms):
        yield build_outcome(
            60 * n, "ab"[arm], float(uniform_samples[n] < get_rates(n)[arm]), probabilities[arm]
        )


def replay_outcomes(outcomes, bandit, learning, start=START, seed=0):
    """The candidate `bandit`, and the steps of its replay."""
    candidate, rng = Candidate(RowValidator("b", bandit), seed), np.random.default_rng(seed)
    return candidate, list(replay(build_log(outcomes, bandit), candidate, learning, start, rng))
