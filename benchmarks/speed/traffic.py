"""A shop's traffic: skewed requests in, and a sale for about a fifth of the actions."""

import math
import multiprocessing
import random
import time
from itertools import count

import msgspec
import numpy as np
from confluent_kafka import Consumer, Producer

from banditstream.kafka.topics import TopicAdmin

LEVELS = ("region", "city", "store")
PRICES = [5.5 + step / 2 for step in range(50)]
COST = 4.0
MAX_IN_FLIGHT = 4000


class ActionFields(msgspec.Struct, gc=False):
    decision_id: str
    action: float


def get_context_path(store, context_count):
    """Ten regions, and cities of a hundred stores."""
    city = store % max(context_count // 100, 10)
    return f"r{city % 10}", f"c{city}", f"s{store}"


def compute_sale_probability(price):
    """About a fifth, at the prices that earn most."""
    return 1 / (1 + math.exp((price - 4) / 10))


class Traffic:
    """Sends at `rate` for `paced_seconds`, and otherwise keeps MAX_IN_FLIGHT requests in flight.

    It runs in a process of its own, so as not to slow a client that is being timed.
    """

    def __init__(
        self,
        kafka,
        context_count,
        *,
        rate=math.inf,
        paced_seconds=math.inf,
        is_keyed=True,
        zipf_exponent=0.8,
        has_limits=False,
    ):
        self._kafka, self._context_count, self._paced_seconds = kafka, context_count, paced_seconds
        self._rate, self._zipf_exponent = rate, zipf_exponent
        self._is_keyed, self._has_limits = is_keyed, has_limits
        spawn_context = multiprocessing.get_context("spawn")
        self._action_count, self._reward_count = (spawn_context.RawValue("q") for _ in range(2))
        self._stopped = spawn_context.Event()
        self._process = spawn_context.Process(target=self._run, daemon=True)

    @property
    def action_count(self):
        return self._action_count.value

    @property
    def reward_count(self):
        return self._reward_count.value

    def __enter__(self):
        self._process.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._process.join()

    def _run(self):
        kafka, self._request_count, self._rng = self._kafka, 0, np.random.default_rng(0)
        self._cumulative_traffic = np.cumsum(
            np.arange(1.0, self._context_count + 1) ** -self._zipf_exponent
        )
        encoding_module = msgspec.json if kafka.encoding == "json" else msgspec.msgpack
        self._encode, self._decode = (
            encoding_module.Encoder().encode,
            encoding_module.Decoder(ActionFields).decode,
        )
        self._ids = (f"{random.getrandbits(80):020x}" for _ in count())
        brokers = {"bootstrap.servers": kafka.brokers, "topic.metadata.refresh.interval.ms": 2000}
        producer = Producer(brokers | {"partitioner": "murmur2_random", "linger.ms": 2})
        consumer = Consumer(brokers | {"group.id": "traffic", "fetch.wait.max.ms": 20})
        admin = TopicAdmin(kafka)
        end_offsets = admin.get_end_offsets(
            ("actions", partition) for partition in range(kafka.partitions)
        )
        consumer.assign(
            [admin.to_topic_partition(partition, end) for partition, end in end_offsets.items()]
        )
        started = time.monotonic()
        while not self._stopped.is_set():
            elapsed = time.monotonic() - started
            limit = self.action_count + MAX_IN_FLIGHT
            if elapsed < self._paced_seconds:
                limit = min(elapsed * self._rate, limit)
            self._send_requests(producer, int(limit - self._request_count))
            self._send_rewards(producer, consumer.consume(MAX_IN_FLIGHT // 4, 0.005))
            producer.poll(0)
        producer.flush()
        consumer.close()

    def _send_requests(self, producer, request_count):
        topic = self._kafka.topic("requests")
        stores = np.searchsorted(
            self._cumulative_traffic,
            self._rng.random(max(request_count, 0)) * self._cumulative_traffic[-1],
        )
        for store, request_id in zip(stores.tolist(), self._ids, strict=False):
            region, city, name = get_context_path(store, self._context_count)
            context = {"region": region, "city": city, "store": name}
            request = {"bandit": "price", "id": request_id, "context": context, "cost": COST}
            if self._has_limits:
                request |= {
                    "cost": COST + random.random(),
                    "max": 20 + store % 7,
                    "unit": request_id,
                }
            key = f"price/{region}/{city}" if self._is_keyed else request_id
            producer.produce(topic, self._encode(request), key)
        self._request_count += len(stores)

    def _send_rewards(self, producer, messages):
        topic = self._kafka.topic("rewards")
        for message in messages:
            if message.error():
                continue
            self._action_count.value += 1
            decision = self._decode(message.value())
            if random.random() < compute_sale_probability(decision.action):
                self._reward_count.value += 1
                reward = self._encode({"decision_id": decision.decision_id, "reward": 1})
                producer.produce(
                    topic, reward, message.key() if self._is_keyed else decision.decision_id
                )
