import math

import pytest
from service import build_pricing_toml

from banditstream import Config, ConfigError

PRICE = build_pricing_toml("10m")


@pytest.fixture
def load_config(tmp_path):
    def load_config(text, encoding="utf-8"):
        (tmp_path / "c.toml").write_text(text, encoding=encoding)
        return Config.from_file(tmp_path / "c.toml")

    return load_config


def test_defaults(load_config):
    price = load_config(PRICE).bandits["price"]
    assert (price.reward_window, price.half_life) == (600, 30 * 86_400)
    assert (price.default_reward, price.explore_share, price.shard_depth) == (0, 0.01, 2)
    assert load_config(PRICE + 'half_life = "never"').bandits["price"].half_life == math.inf


def test_a_grid_has_no_rounding_noise(load_config):
    config = load_config(PRICE.replace("5.0, max = 30.0, step = 0.5", "0.1, max = 0.7, step = 0.1"))
    assert config.bandits["price"].action.grid == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]


def test_a_file_saved_by_windows_reads_the_same(load_config):
    assert load_config(PRICE.replace("\n", "\r\n"), "utf-8-sig") == load_config(PRICE)
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load_config(PRICE, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PRICE + "halflife = 3", "bandits.price: unknown key `halflife`.*nearest.*`half_life`"),
        (PRICE.replace("step", "stepp"), "bandits.price.action: .*`stepp`.*`step`"),
        (PRICE + "[kafka]\nbroker = 'x'", "kafka: unknown key `broker`.*`brokers`"),
        (PRICE.replace("bandits", "bandit"), "unknown key `bandit`.*`bandits`"),
        (PRICE.replace("10m", "10 minutes"), "reward_window: '10 minutes' is not a duration"),
        (PRICE.replace("binary", "real"), "needs `missing_reward`"),
        (PRICE.replace("30.0", "3.0"), "`min` is above `max`"),
        (PRICE + "missing_reward = 2", "`missing_reward` must be 0 or 1"),
        (PRICE + "arms = ['a']", "either `action` or `arms`"),
        (PRICE + "shard_by = 'town'", "`shard_by`: unknown level `town`"),
        (PRICE + "holdout = 10", "holdout: Expected `float` <= 1"),
        (PRICE + "[kafka]\nsasl = 'PLAIN'", "`sasl` needs `username` and `password`"),
        (PRICE + "policy = 'ucb'", "policy: `ucb` is not one of: thompson, bayes_ucb"),
        (PRICE + "epsilon = 0", "`epsilon` needs the policy `epsilon_greedy`, not `thompson`"),
        (PRICE + "quantile = 0.8", "`quantile` needs the policy `bayes_ucb`"),
        (PRICE + "discount = 0.9", "`discount` needs the policy `gittins`"),
        (PRICE + "policy = 'uniform'\nexploration = 1", "`exploration` .* `thompson` or `ucb1`"),
        (PRICE + "prior = { kernel = 'x' }", "prior.kernel: `x` is not one of: rbf, matern$"),
        (PRICE + "features = { device = ['a'] }", "write each as name = { min"),
        (PRICE + "levels = 3\n", "line 8"),
        ("", "there is no bandit"),
    ],
)
def test_an_invalid_setting_is_reported(load_config, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(text)


def test_the_environment_gives_brokers_and_secrets_that_stay_out_of_reprs(load_config, monkeypatch):
    monkeypatch.setenv("BANDITSTREAM_BROKERS", "127.0.0.1:1")
    monkeypatch.setenv("BANDITSTREAM_PASSWORD", "hunter2")
    config = load_config(PRICE + "[kafka]\nbrokers = 'x:1'\nsasl = 'PLAIN'\nusername = 'shop'")
    assert (config.kafka.brokers, config.kafka.password) == ("127.0.0.1:1", "hunter2")
    assert "hunter2" not in repr(config)


def test_the_version_follows_the_settings(load_config):
    versions = [
        load_config(PRICE + extra_line).bandits["price"].version
        for extra_line in ("", "\n", "holdout = 0.1")
    ]
    assert versions[0] == versions[1] != versions[2]
