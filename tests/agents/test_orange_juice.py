"""Two workers learn a grocery chain's weekly sales, in which all stores share prices and shocks."""

import time

import numpy as np
import polars as pl
import pytest
from learning import predict_expected_rewards, run_maintenance
from service import wait_until

from banditstream.operations.migration import open_migration
from banditstream_schemas import Request
from banditstream_schemas.constraints import build_constraints

BANDIT = """
[bandits.juice]
action = { min = 0.3, max = 1.7, step = 0.025, relative = true }
features = { deal = { min = 0, max = 1 }, feat = { min = 0, max = 1 } }
reward_type = "count"
payoff = "margin"
reward_window = "7d"
"""
CROSSED, NESTED = 'levels = ["store"]\ncrossed = [["brand"]]', 'levels = ["brand", "store"]'
LAST_TRAINING_WEEK, WEEK_SECONDS = 148, 7 * 86_400
UNSEEN = {"store": "2", "brand": "5"}
NO_PROMOTION = {"deal": 0.0, "feat": 0.0}


@pytest.fixture(scope="module")
def sales(shared_data):
    """With each brand's median and highest training price."""
    rows = pl.read_csv(shared_data / "orange_juice.csv.gz").sort("week")
    prices = pl.col("price").filter(pl.col("week") <= LAST_TRAINING_WEEK)
    return rows.with_columns(
        pl.col("deal").cast(pl.Float64),
        reference=prices.median().over("brand"),
        top_price=prices.max().over("brand"),
    ).with_columns(
        context=pl.struct(pl.col("store", "brand").cast(pl.String)),
        features=pl.struct("deal", "feat"),
    )


def publish_weekly_sales(deployment, sales):
    """The last training week is now. One store and brand are never seen together."""
    now, training_sales = time.time(), sales.filter(pl.col("week") <= LAST_TRAINING_WEEK)
    with deployment.create_client() as client:
        for (week,), rows in training_sales.group_by("week", maintain_order=True):
            client.observe(
                {
                    "bandit": "juice",
                    "id": f"{week}-{row['store']}-{row['brand']}",
                    "time": now - (LAST_TRAINING_WEEK - week) * WEEK_SECONDS,
                    "action": row["price"],
                    "reward": row["units"],
                }
                | {field: row[field] for field in ("context", "features", "reference")}
                for row in rows.iter_rows(named=True)
                if row["context"] != UNSEEN
            )
            client.flush()
            time.sleep(0.15)
    wait_until(lambda: not any(row.lag for row in deployment.get_status().partitions), 120)


def wait_for_stable_curve(deployment):
    def is_stable():
        before = deployment.inspect("juice").reward.mean
        time.sleep(3)
        return deployment.inspect("juice").reward.mean == pytest.approx(before, rel=1e-4)

    wait_until(is_stable, 120)


def measure_curves(deployment, sales):
    """WAPE on the test weeks; fractions of rising curves and of best prices above `top_price`."""
    bandit, now = deployment.config.bandit("juice"), time.time()

    def build_row_constraints(row, features):
        fields = {"cost": 0.0, "reference": row["reference"]}
        return build_constraints(bandit, Request("juice", "id", row["context"], features, **fields))

    with open_migration(deployment.config, "read the state") as operation:
        operation.copy_state()
        learner = operation.build_engine_state().learners["juice"]
        run_maintenance(learner, now)  # As a worker does, to refit what the journal held.
        test_sales = sales.filter(pl.col("week") > LAST_TRAINING_WEEK)
        test_constraints = [
            build_row_constraints(row, row["features"]) for row in test_sales.iter_rows(named=True)
        ]
        errors = (
            predict_expected_rewards(learner, test_constraints, test_sales["price"], now)
            - test_sales["units"].to_numpy()
        )
        grid, is_rising, is_above_top = np.array(bandit.action.grid), [], []
        training_sales = sales.filter(pl.col("week") <= LAST_TRAINING_WEEK)
        for row in training_sales.group_by("store", "brand").last().iter_rows(named=True):
            constraints, prices = build_row_constraints(row, NO_PROMOTION), grid * row["reference"]
            units = learner.predict(
                constraints.path, grid, NO_PROMOTION, now, constraints.crossed
            ).mean
            central_units = units[(grid >= 0.7) & (grid <= 1.2)]
            is_rising.append((central_units / np.minimum.accumulate(central_units)).max() > 1.1)
            is_above_top.append(
                prices[((prices - row["cost"]) * units).argmax()] > row["top_price"]
            )
    return (
        np.abs(errors).sum() / test_sales["units"].sum(),
        np.mean(is_rising),
        np.mean(is_above_top),
    )


@pytest.mark.parametrize(
    ("hierarchies", "half_life"),
    [(CROSSED, "365d"), (NESTED, "365d"), (CROSSED, "30d")],
    ids=["crossed", "nested", "default half-life"],
)
def test_weekly_sales_give_accurate_curves_and_plausible_prices(
    service, sales, hierarchies, half_life
):
    deployment = service(f'{BANDIT}{hierarchies}\nhalf_life = "{half_life}"').start("a", "b")
    publish_weekly_sales(deployment, sales)
    wait_for_stable_curve(deployment)
    wape, rising_fraction, above_top_fraction = measure_curves(deployment, sales)
    print(f"WAPE {wape:.3f}, rising {rising_fraction:.1%}, above top {above_top_fraction:.1%}")
    assert wape <= 0.55
    if half_life == "365d":
        assert wape <= 0.53
        assert rising_fraction <= 0.02
        assert above_top_fraction <= 0.55

    latest_rows = sales.filter(week=LAST_TRAINING_WEEK, store=2).iter_rows(named=True)
    with deployment.create_client() as client:
        for row in latest_rows:
            fields = {"features": NO_PROMOTION, "cost": row["cost"], "reference": row["reference"]}
            prices = [client.decide("juice", row["context"], **fields).action for _ in range(5)]
            assert row["cost"] < np.median(prices) < row["top_price"] + 0.25 * row["reference"]
    assert [worker.poll() for worker in deployment.workers.values()] == [None, None]
