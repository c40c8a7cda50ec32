"""Records on an internal topic that no release of the service wrote."""

import logging
from collections import Counter

log = logging.getLogger("banditstream")  # Commands silence `banditstream.kafka`, for librdkafka.

corrupt_record_counts: Counter[str] = Counter()
"""By topic, how many were skipped and are not yet in a worker's metrics."""


def report_corrupt_record(
    topic: str, partition: int | None, offset: int | None, cause: object
) -> None:
    corrupt_record_counts[topic] += 1
    log.warning("skipped offset %s of %s partition %s: %s", offset, topic, partition, cause)
