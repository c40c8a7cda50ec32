"""The peer: Quix Streams with Vowpal Wabbit's CATS, run as `quix_wabbit BROKERS PREFIX WINDOW`.

Pending decisions are in Quix's RocksDB state, with a changelog. It does less work than the
service: it validates no event, deduplicates no retry, never saves or pools its model, counts at
least once, and closes a key's windows only when that key's next event comes.
"""

import sys
import time

import msgspec
from quixstreams import Application
from vowpalwabbit import Workspace

from benchmarks.speed.traffic import PRICES

encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode


def main(brokers, prefix, window):
    model = Workspace(
        f"--cats {len(PRICES)} --bandwidth 1 --min_value {PRICES[0]} --max_value {PRICES[-1]} "
        "--epsilon 0.05 --quiet"
    )
    app = Application(
        brokers,
        consumer_group=f"{prefix}.workers",
        auto_offset_reset="earliest",
        consumer_poll_timeout=0.02,  # Else it waits a second for each batch to fill.
    )
    producer = app.get_producer()  # Faster than branching the dataframe, which copies each value.
    requests, rewards = (
        app.topic(f"{prefix}.{name}", value_deserializer="bytes")
        for name in ("requests", "rewards")
    )

    def format_features(context):
        return f"|r {context['region']} |c {context['city']} |s {context['store']}"

    def handle_event(value, key, timestamp, headers, state):
        """A key's pending decisions are numbered, so that the oldest is one read away."""
        event, now = decode(value), time.time()
        oldest_number, next_number, expiry_time = state.get("queue", (0, 0, now + window))
        if "reward" in event:
            if pending := state.get(event["decision_id"]):
                state.set(event["decision_id"], pending | {"reward": event["reward"]})
        else:
            action, density = model.predict(format_features(event["context"]))
            decision = {"decision_id": str(next_number), "action": action, "propensity": density}
            state.set(str(next_number), event | decision | {"time": now, "reward": 0})
            producer.produce(f"{prefix}.actions", encode(decision | {"id": event["id"]}), key)
            next_number += 1
        while oldest_number < next_number and expiry_time <= now:
            pending = state.get(str(oldest_number))
            if (expiry_time := pending["time"] + window) > now:
                break
            loss = -(pending["action"] - pending["cost"]) * pending["reward"] / PRICES[-1]
            label = f"ca {pending['action']}:{loss}:{pending['propensity']}"
            model.learn(f"{label} {format_features(pending['context'])}")
            producer.produce(f"{prefix}.outcomes", encode(pending), key)
            state.delete(str(oldest_number))
            oldest_number += 1
        state.set("queue", (oldest_number, next_number, expiry_time))

    events = app.dataframe(requests).concat(app.dataframe(rewards))
    events.update(handle_event, stateful=True, metadata=True)
    with producer:
        app.run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
