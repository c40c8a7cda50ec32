"""Compares the estimators with Open Bandit Pipeline's, on the Open Bandit Dataset's sample.

It checks that equal formulas give equal numbers. Then it estimates each of the two logging policies
from the other's log, and prints the errors against the click rate that the policy really had.

obp needs PyTorch and asks for an older Python, so give it an environment of its own:

    pip install . torch pandas seaborn scikit-learn pyyaml tqdm
    pip install --no-deps --ignore-requires-python obp==0.5.7
    PYTHONPATH=tests python benchmarks/obp_agreement.py

The data (Saito et al., arXiv:2008.07146, Apache-2.0) comes with obp.
"""

import math
from pathlib import Path

import numpy as np
import obp
import polars as pl
import yaml
from logs import count_open_bandit_actions, estimate_open_bandit_value
from msgspec.structs import astuple
from obp import ope
from sklearn.linear_model import LogisticRegression

from banditstream.backtest.estimators import estimates
from banditstream.backtest.tally import Scores, Tally

PACKAGE = Path(obp.__file__).parent
PEERS = {
    "inverse propensity": ope.InverseProbabilityWeighting(),
    "self-normalised": ope.SelfNormalizedInverseProbabilityWeighting(),
    "direct": ope.DirectMethod(),
    "doubly robust": ope.DoublyRobust(),
}
ITEM_COUNT, POSITION_COUNT = 34, 3


def estimate_thompson_target(rng):
    """By item and position: the probability that the production prior's top three put it there."""
    prior = yaml.safe_load((PACKAGE / "policy/conf/prior_bts.yaml").read_text())["men"]
    ranked = np.argsort(-rng.beta(prior["alpha"], prior["beta"], (100_000, ITEM_COUNT)))
    counts = [
        np.bincount(ranked[:, position], minlength=ITEM_COUNT) for position in range(POSITION_COUNT)
    ]
    return np.array(counts).T / len(ranked)


def read_log(logger):
    return pl.read_csv(PACKAGE / f"dataset/obd/{logger}/men/men.csv")


def check_agreement(logger, target, peers, rng):
    log = read_log(logger)
    items, clicks, propensities = (
        log[name].to_numpy() for name in ("item_id", "click", "propensity_score")
    )
    rows, positions = np.arange(log.height), log["position"].to_numpy() - 1
    targets = np.tile(target, (log.height, 1, 1))
    model = rng.uniform(0, 0.01, targets.shape)
    scores = Scores.from_table(
        targets[rows, :, positions], items, propensities, clicks, model[rows, :, positions]
    )
    our_estimates, all_match = estimates(Tally().add(scores)), True
    for name, peer in peers.items():
        expected = peer.estimate_policy_value(
            reward=clicks,
            action=items,
            position=positions,
            pscore=propensities,
            action_dist=targets,
            estimated_rewards_by_reg_model=model,
        )
        value = our_estimates[name].value.mean
        print(
            f"{logger:8}{name:20}{value:.12f}  obp {expected:.12f}  off by {value - expected:.0e}"
        )
        all_match &= math.isclose(value, expected, rel_tol=1e-9)
    return all_match


def print_errors(logger, target_name, target, observed):
    """`target` is by position and item. obp's model is a cross-fitted logistic regression."""
    log = read_log(logger)
    users = log.select(pl.col("^user_feature_.*$")).to_dummies().to_numpy()
    feedback = {
        "action": log["item_id"].to_numpy(),
        "reward": log["click"].to_numpy(),
        "pscore": log["propensity_score"].to_numpy(),
        "position": log["position"].to_numpy() - 1,
    }
    regression = ope.RegressionModel(LogisticRegression(max_iter=1000), ITEM_COUNT, POSITION_COUNT)
    model = regression.fit_predict(context=users, **feedback, n_folds=3, random_state=0)
    intervals = {"banditstream, direct": astuple(estimate_open_bandit_value(log, target))}
    for name, peer in PEERS.items():
        interval = peer.estimate_interval(
            **feedback,
            action_dist=np.tile(target.T, (log.height, 1, 1)),
            estimated_rewards_by_reg_model=model,
            n_bootstrap_samples=1000,
            random_state=0,
        )
        intervals[f"obp, {name}"] = interval.values()
    print(f"\n{target_name} (observed {observed:.3%}), from the log of {logger}")
    for name, (mean, low, high) in intervals.items():
        verdict = "covers" if low <= observed <= high else "misses"
        print(
            f"  {name:24}{mean:.3%} ({low:.3%} to {high:.3%}) {mean / observed - 1:+.0%} {verdict}"
        )


def main():
    rng = np.random.default_rng(0)
    # obp's replay is defined for a uniform log and a target with no randomness.
    # These items were clicked, so that the two cannot agree merely on zero.
    clicked = read_log("random").filter(click=1).unique("position", keep="first").sort("position")
    fixed = np.eye(ITEM_COUNT)[:, clicked["item_id"].to_numpy()]
    results = [
        check_agreement("random", estimate_thompson_target(rng), PEERS, rng),
        check_agreement("bts", np.full((ITEM_COUNT, POSITION_COUNT), 1 / ITEM_COUNT), PEERS, rng),
        check_agreement("random", fixed, {"rejection replay": ope.ReplayMethod()}, rng),
    ]
    rates = {name: read_log(name)["click"].mean() for name in ("random", "bts")}
    for logger, name in (("bts", "random"), ("random", "bts")):
        print_errors(logger, name, count_open_bandit_actions(read_log(name)), rates[name])
    print_errors("random", "the prior of bts", estimate_thompson_target(rng).T, rates["bts"])
    raise SystemExit(0 if all(results) else "the estimators disagree")


if __name__ == "__main__":
    main()
