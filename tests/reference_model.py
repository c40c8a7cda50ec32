"""A traffic generator and test oracle, which records what the service must produce.

It uses Kafka directly, and shares no code with the service's reading of events. It is also the
caller of some `LocalClient`s, whose decisions it rewards as another process would.
"""

import random
import threading
import time
from bisect import bisect
from collections import Counter, defaultdict
from functools import partial

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition

encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode

LEVELS = ("region", "city", "store")
BANDITS = ("price", "sale", "units")
"""Their rewards are real, binary and counts. `units` also has a crossed level, `brand`."""
PATHS = [(f"r{r}", f"c{c}", f"s{s}") for r in range(3) for c in range(8) for s in range(3)]
LOCAL_FRACTION = 0.3


def draw_rewards(rng, action):
    mean, count = 3 - abs(action["action"] - 15) / 5, rng.choice([0, 0, 1, 1, 1, 2])
    if action["bandit"] == "sale":
        return [1] * (rng.random() < 0.1 + mean / 4)
    if action["bandit"] == "units":
        return [rng.binomialvariate(10, 0.1 + mean / 10) for _ in range(count)]
    return [round(8 * rng.gauss(mean, 1)) / 8 for _ in range(count)]  # Eighths add up exactly.


class ReferenceModel:
    def __init__(self, brokers, prefix, window, seed, local_clients=()):
        self.window = window
        self.local_times = {}  # decision id: when Kafka first appended a local decision
        self._local_clients = local_clients
        self.requests = {}  # id: path
        self.request_append_times = defaultdict(list)  # id: the append time of each copy
        self.actions = {}  # decision id: the action's bytes, decoded
        self.rewards = defaultdict(dict)  # decision id: {reward id: (amount, earliest append)}
        self.errors = []
        self.max_response_gap = 0.0
        self._answered = set()
        self._seed = seed
        self._topic = f"{prefix}.{{}}".format
        settings = {"bootstrap.servers": brokers, "log_level": 0, "reconnect.backoff.max.ms": 500}
        settings["topic.metadata.refresh.interval.ms"] = 1000
        settings["socket.timeout.ms"] = 5000
        producer_settings = settings | {"enable.idempotence": True, "partitioner": "murmur2_random"}
        # With more in flight, a partition that is being created can lose an acknowledged record.
        self._producer = Producer(producer_settings | {"max.in.flight": 1})
        self._transactional_producer = Producer(
            producer_settings | {"transactional.id": f"{prefix}-aborter"}
        )
        self._transactional_producer.init_transactions(60)
        self._consumer = Consumer(settings | {"group.id": prefix, "enable.auto.commit": False})
        self._is_running = True
        self._reader = threading.Thread(target=self._read_actions)
        self._reader.start()

    @property
    def unanswered_count(self):
        return len(self.requests) - len(self._answered)

    def close(self):
        self._is_running = False
        self._reader.join()
        self._consumer.close()
        assert self._producer.flush(60) == 0

    def publish_requests(self, count):
        for _ in range(count):
            id = str(len(self.requests))
            rng = random.Random(f"{self._seed}/request/{id}")
            path = rng.choice(PATHS)[: rng.choice([3] * 17 + [2, 1, 0])]
            bandit, context = rng.choice(BANDITS), dict(zip(LEVELS, path, strict=False))
            if bandit == "units":
                context["brand"] = rng.choice("xyz")
            self.requests[id] = path
            key = "/".join((bandit, *path[:2])).encode()
            if self._local_clients and rng.random() < LOCAL_FRACTION:
                self._decide_locally(bandit, id, context, key, rng)
                continue
            value = encode({"bandit": bandit, "id": id, "context": context, "reply": 0})
            self._publish("requests", key, value, rng, partial(self._record_request, id))

    def publish_aborted_events(self):
        """Events in a transaction that is then aborted must have no effect."""
        recent_ids = list(self.actions)[-5:]
        try:
            self._transactional_producer.begin_transaction()
            self._transactional_producer.produce(
                self._topic("requests"), encode({"bandit": "price", "id": "aborted", "reply": 0})
            )
            for decision_id in recent_ids:
                reward = {"decision_id": decision_id, "reward": 1000, "id": "aborted"}
                self._transactional_producer.produce(self._topic("rewards"), encode(reward))
            self._transactional_producer.flush(60)
        finally:
            self._transactional_producer.abort_transaction(60)

    def read_local_records(self, records):
        """From the rewards topic, when each local decision's window starts. Returns the repeats."""
        decision_ids, repeat_count = {a["id"]: id for id, a in self.actions.items()}, 0
        for record in records:
            if record.key() == b"\0decisions":
                for request, _, decision_time, *_ in map(decode, decode(record.value())[-1]):
                    decision_id = decision_ids[decode(request)["id"]]
                    repeat_count += decision_id in self.local_times
                    start = max(decision_time, record.timestamp()[1] / 1000)
                    self.local_times.setdefault(decision_id, start)
                    self.actions[decision_id]["time"] = decision_time
        return repeat_count

    def count_early_rewards(self):
        return sum(
            append_time < start
            for decision_id, start in self.local_times.items()
            for _, append_time in self.rewards[decision_id].values()
        )

    def get_deadline(self, decision_id):
        return self.local_times.get(decision_id, self.actions[decision_id]["time"]) + self.window

    def sum_timely_rewards(self, decision_id):
        """Sum a decision's distinct rewards that were appended within the window; None if none."""
        deadline = self.get_deadline(decision_id)
        amounts = [
            amount
            for amount, append_time in self.rewards[decision_id].values()
            if append_time <= deadline
        ]
        return sum(amounts) if amounts else None

    def check_actions(self):
        assert not self.errors, self.errors[:3]
        mismatched_ids = sorted(self._answered ^ self.requests.keys())[:5]
        assert not mismatched_ids, f"actions and requests do not match: {mismatched_ids}"
        by_request = defaultdict(list)
        for action in self.actions.values():
            by_request[action["id"]].append(action["time"])
        for id, times in by_request.items():
            # Only a copy that Kafka appended after the window may be decided anew.
            late_copies = sum(
                append_time > min(times) + self.window - 0.001
                for append_time in self.request_append_times[id]
            )
            assert len(times) <= 1 + late_copies, f"request {id} has {len(times)} decisions"

    def check_outcomes(self, outcomes):
        outcome_counts = Counter(outcome.decision_id for outcome in outcomes)
        assert outcome_counts == Counter(self.actions.keys()), "not one outcome for each decision"
        arrival_times = self._index_arrival_times()
        for outcome in outcomes:
            action = self.actions[outcome.decision_id]
            reward = self.sum_timely_rewards(outcome.decision_id)
            assert (outcome.action, outcome.context) == (action["action"], action["context"])
            assert outcome.propensity == action["propensity"]
            if reward is not None:
                assert (outcome.status, outcome.reward) == ("rewarded", reward), (outcome, reward)
            elif outcome.status == "held":
                times = arrival_times[outcome.bandit, outcome.decision_id[:8]]
                start, end = action["time"], self.get_deadline(outcome.decision_id)
                assert bisect(times, start) == bisect(times, end), f"rewards came for {outcome}"
            else:
                assert (outcome.status, outcome.reward) == ("defaulted", 0), outcome

    def build_observations(self, held_ids):
        """The expected training samples, as observations for an `Engine`."""
        return [
            {"id": decision_id, "reward": self.sum_timely_rewards(decision_id) or 0}
            | {field: action[field] for field in ("bandit", "time", "context", "action")}
            for decision_id, action in self.actions.items()
            if decision_id not in held_ids
        ]

    def _index_arrival_times(self):
        """By bandit and key hash. A decision may be held only if none is within its window."""
        times = defaultdict(list)
        for decision_id, action in self.actions.items():
            for _, append_time in self.rewards[decision_id].values():
                if append_time <= self.get_deadline(decision_id):
                    times[action["bandit"], decision_id[:8]].append(append_time)
        return defaultdict(list, {key: sorted(values) for key, values in times.items()})

    def _decide_locally(self, bandit, id, context, key, rng):
        """One call in ten is retried."""
        client, now = rng.choice(self._local_clients), time.time()
        for _ in range(2 if rng.random() < 0.1 else 1):
            decision = client.decide(bandit, context, id=id, timeout=0)
            if decision.decision_id is None:
                self.errors.append(f"not recorded: {decision}")
            action = {"bandit": bandit, "context": context, "time": now}
            self._receive(action | msgspec.to_builtins(decision), key)

    def _publish(self, topic, key, value, rng, on_append):
        """One in ten is sent twice; one in five has a wrong key or none."""

        def on_delivery(error, message):
            if error:
                self.errors.append(f"not published: {error}")
            else:
                on_append(message.timestamp()[1] / 1000)

        for _ in range(2 if rng.random() < 0.1 else 1):
            sent_key = rng.choice([key] * 8 + [None, rng.randbytes(4)])
            self._producer.produce(self._topic(topic), value, sent_key, on_delivery=on_delivery)
        self._producer.poll(0)

    def _record_request(self, id, append_time):
        self.request_append_times[id].append(append_time)

    def _record_reward(self, decision_id, id, amount, append_time):
        _, earlier_time = self.rewards[decision_id].get(id, (amount, append_time))
        self.rewards[decision_id][id] = (amount, min(append_time, earlier_time))

    def _read_actions(self):
        self._consumer.assign([TopicPartition(self._topic("actions"), 0, OFFSET_BEGINNING)])
        last_action_time = None
        while self._is_running:
            self._producer.poll(0)
            try:
                messages = self._consumer.consume(1000, 0.05)
            except KafkaException:
                continue
            for message in messages:
                if not message.error():
                    self._receive(decode(message.value()), message.key())
                    now = time.monotonic()
                    self.max_response_gap = max(
                        self.max_response_gap, now - (last_action_time or now)
                    )
                    last_action_time = now

    def _receive(self, action, key):
        decision_id = action["decision_id"]
        if decision_id in self.actions:
            if self.actions[decision_id] != action:
                self.errors.append(f"two actions: {self.actions[decision_id]} and {action}")
            return
        self.actions[decision_id] = action
        rng = random.Random(f"{self._seed}/reward/{action['id']}")
        for id, amount in zip("ab", draw_rewards(rng, action), strict=False):
            value = encode({"decision_id": decision_id, "reward": amount, "id": id})
            self._publish(
                "rewards", key, value, rng, partial(self._record_reward, decision_id, id, amount)
            )
        self._answered.add(action["id"])
