"""The peer: idiomatic Faust with `bayesianbandits`, in micro-batches of up to 1,000.

Run as `faust_bayesian BROKERS PREFIX WINDOW CONTEXTS`. It does less work than the service: its
pending decisions and its model are only in memory, and a whole batch shares one posterior draw.
"""

import sys
import time
from collections import OrderedDict

import faust
import msgspec
import numpy as np
from bayesianbandits import NormalInverseGammaRegressor
from scipy import sparse

from benchmarks.speed.traffic import LEVELS, PRICES, get_context_path

encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode
FEATURE_COUNT = 16


class StackedModel:
    def __init__(self, context_count):
        paths = {
            get_context_path(store, context_count)[:depth]
            for store in range(context_count)
            for depth in range(4)
        }
        self.nodes = {path: index for index, path in enumerate(sorted(paths))}
        angles = np.outer(
            np.linspace(0, 1, len(PRICES)), np.arange(1, FEATURE_COUNT // 2) * np.pi / 2
        )
        line = np.vander(np.linspace(-1, 1, len(PRICES)), 2)
        self.basis = np.hstack([line, np.cos(angles) / 3, np.sin(angles) / 3])
        self.width = len(paths) * FEATURE_COUNT
        self.identity = sparse.eye_array(self.width, format="csc")
        self.model = NormalInverseGammaRegressor(sparse=True, random_state=0)

    def get_lineages(self, events):
        paths = [tuple(event["context"][level] for level in LEVELS) for event in events]
        return np.array([[self.nodes[path[:depth]] for depth in range(4)] for path in paths])

    def choose(self, requests):
        weights = self.model.sample(self.identity).reshape(-1, FEATURE_COUNT)
        sales = weights[self.get_lineages(requests)].sum(axis=1) @ self.basis.T
        margins = np.array(PRICES) - [[request["cost"]] for request in requests]
        return (margins * sales).argmax(axis=1).tolist()

    def learn(self, expired):
        columns = self.get_lineages(expired)[:, :, None] * FEATURE_COUNT + np.arange(FEATURE_COUNT)
        values = np.tile(self.basis[[pending["index"] for pending in expired]], 4)
        starts = np.arange(len(expired) + 1) * 4 * FEATURE_COUNT
        rows = sparse.csr_array(
            (values.ravel(), columns.ravel(), starts), (len(expired), self.width)
        )
        self.model.partial_fit(
            rows.tocsc(), np.array([float(pending["reward"]) for pending in expired])
        )


def main(brokers, prefix, window, context_count):
    app = faust.App(
        f"{prefix}.workers",
        broker=f"kafka://{brokers}",
        value_serializer="raw",
        key_serializer="raw",
        web_enabled=False,
        topic_disable_leader=True,
        broker_session_timeout=60,
        broker_request_timeout=90,
    )
    requests, rewards, actions, outcomes = (
        app.topic(f"{prefix}.{name}") for name in ("requests", "rewards", "actions", "outcomes")
    )
    model, pending = StackedModel(context_count), OrderedDict()

    @app.agent(requests)
    async def handle_requests(stream):
        async for values in stream.take(1000, within=0.05):
            events, now = list(map(decode, values)), time.time()
            for event, index in zip(events, model.choose(events), strict=True):
                decision = {"decision_id": event["id"], "action": PRICES[index], "time": now}
                pending[event["id"]] = event | decision | {"index": index, "reward": 0}
                await actions.send(key=event["id"].encode(), value=encode(decision))
            expired = []
            while pending and next(iter(pending.values()))["time"] + window < now:
                expired.append(pending.popitem(last=False)[1])
                await outcomes.send(value=encode(expired[-1]))
            if expired:
                model.learn(expired)

    @app.agent(rewards)
    async def handle_rewards(stream):
        async for value in stream:
            reward = decode(value)
            if decision := pending.get(reward["decision_id"]):
                decision["reward"] = reward["reward"]

    faust.Worker(app, loglevel="warning", quiet=True).execute_from_commandline()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
