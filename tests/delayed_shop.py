"""A shop whose sales reach an `Engine` after a delay, through a feed that may lose them."""

from collections import defaultdict

import numpy as np

from banditstream import Config, Engine

HOUR, DAY = 3600, 86_400
START = 20_002 * DAY  # a Sunday, at midnight
REGIONS = ("east", "west", "north", "south")


class DelayedShop:
    """`get_rate` takes an action and its time. `is_delivered` takes a reward's region and time."""

    def __init__(self, settings, get_rate, draw_delay=None, hourly_count=200, seed=0, **fields):
        self.engine = Engine(Config.from_dict({"bandits": {"b": settings}}), seed=seed)
        self.get_rate, self.hourly_count, self.fields = get_rate, hourly_count, fields
        self.draw_delay = draw_delay or (lambda rng, action: 1.0)
        self.is_delivered = lambda region, time: True
        self.now, self.rng = START, np.random.default_rng(seed)
        self.actions, self.outcomes, self.alarms = [], [], []
        self._regions = REGIONS if "levels" in settings else (None,)
        self._pending_sales = defaultdict(list)

    def run(self, days, hourly_count=None):
        """Decisions are made on the hour, and rewards are delivered at the next one."""
        count = self.hourly_count if hourly_count is None else hourly_count
        for _ in range(round(24 * days)):
            self._decide(count)
            self.now += HOUR
            self._deliver(self._pending_sales.pop(self.now // HOUR, []))
            self.outcomes += self.engine.advance(self.now)
            self.alarms += [(self.now, alarm) for alarm in self.engine.list_feed_alarms()]
        return self

    def list_final_outcomes(self):
        return list({outcome.decision_id: outcome for outcome in self.outcomes}.values())

    def predict_mean(self, action, **context):
        return self.engine.predict("b", context, [action], now=self.now).mean[0]

    def _decide(self, count):
        regions = self.rng.choice(np.array(self._regions), count)
        requests = [
            {"bandit": "b", "id": f"{self.now}-{index}", "context": {"region": region}}
            | self.fields
            for index, region in enumerate(regions.tolist())
        ]
        actions = self.engine.decide(requests, self.now)
        self.actions += actions
        window = self.engine.config.bandits["b"].reward_window
        for action, variate in zip(actions, self.rng.random(count).tolist(), strict=True):
            if variate < self.get_rate(action.action, self.now):
                delay = self.draw_delay(self.rng, action.action)
                if delay <= window:
                    self._pending_sales[-int(-(self.now + delay) // HOUR)].append(
                        (self.now + delay, action)
                    )

    def _deliver(self, sales):
        for time, action in sorted(sales, key=lambda sale: sale[0]):
            if self.is_delivered(action.context.get("region"), time):
                self.engine.reward([{"decision_id": action.decision_id, "reward": 1}], time)
