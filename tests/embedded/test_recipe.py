"""The recipe of docs/recommend.md, with its own commands, on real workers."""

import polars as pl
from test_docs import ROOT, find_code_blocks, parse_commands, run_python

STORE_COUNT = 6


def test_orange_juice_from_import_to_recommend(service, shared_data):
    steps = find_code_blocks(ROOT / "docs" / "recommend.md", "toml", "python", "sh")
    (_, settings), (_, code), (_, script), _gateway_example = steps[-4:]
    deployment, sales = service(settings), pl.read_csv(shared_data / "orange_juice.csv.gz")
    sales = sales.filter(pl.col("store").rank("dense") <= STORE_COUNT)
    sales.write_csv(deployment.directory / "orange_juice.csv.gz", compression="gzip")
    run_python(code, deployment.directory)
    deployment.start()
    for arguments in parse_commands(script):
        deployment.run(*arguments)

    prices = pl.read_csv(deployment.directory / "prices.csv")
    assert prices.select("store", "brand", "cost").equals(
        pl.read_csv(deployment.directory / "shelves.csv").drop("reference")
    )
    median_units = sales.filter(deal=0, feat=0).group_by("store", "brand").agg(pl.median("units"))
    max_prices = sales.group_by("brand").agg(top=pl.max("price"))
    prices = prices.join(median_units, ["store", "brand"]).join(max_prices, "brand")
    action, ratio = pl.col("action"), pl.col("action") / pl.col("reference")
    relative_to_brand = [pl.col(c) / pl.col(c).mean().over("brand") for c in ("payoff", "units")]
    is_flagged, is_near_reference = pl.col("is_extrapolated"), ratio.is_between(0.85, 1)
    is_above_history = ratio > pl.col("top") / pl.col("reference") + 0.05
    checks = prices.select(
        all_shelves=pl.len() == 11 * STORE_COUNT,
        above_cost=(action > pl.col("cost")).all(),
        in_cents=(action == action.round(2)).all(),
        in_interval=action.is_between("action_low", "action_high").all(),
        margin=(pl.col("payoff") / pl.col("reward") - action + pl.col("cost")).abs().max() < 1e-9,
        flagged_above_history=is_flagged.filter(is_above_history).all(),
        some_above_history=is_above_history.any(),
        unflagged_near_reference=~is_flagged.filter(is_near_reference).any(),
        some_near_reference=is_near_reference.any(),
        plausible=ratio.median().is_between(0.9, 1.4),
        busy_stores_earn_more=pl.corr(*relative_to_brand) > 0.5,
    )
    assert [check.name for check in checks if not check.item()] == []
