"""A write that Kafka rejects once, as it does while a leader changes, must still be delivered."""

import socket
import socketserver
import threading
import time
from contextlib import suppress

import pytest
from msgspec.structs import replace
from service import ONE_ARM

from banditstream.kafka.producer import PipelinedProducer, RecordBatch, RecordProducer
from banditstream.kafka.topics import TopicAdmin

PRODUCE_API_KEY = bytes(2)


def relay_frames(source, target, transform):
    """Forward Kafka's frames, each of which starts with its size."""
    with suppress(OSError), source.makefile("rb") as frames:
        while size := frames.read(4):
            target.sendall(size + transform(frames.read(int.from_bytes(size))))
        target.shutdown(socket.SHUT_WR)


class FailOnceProxy(socketserver.ThreadingTCPServer):
    """A proxy that makes the broker reject the first produce request with a retriable error."""

    daemon_threads = True

    def __init__(self, broker):
        super().__init__(("127.0.0.1", 0), None)
        host, port = broker.split(":")
        self.broker = (socket.gethostbyname(host), int(port))
        self.has_failed = False

    def finish_request(self, client, _):
        with socket.create_connection(self.broker) as broker:
            threading.Thread(
                target=relay_frames, args=(client, broker, self.corrupt_first_produce), daemon=True
            ).start()
            relay_frames(broker, client, self.rewrite_broker_address)

    def corrupt_first_produce(self, request):
        if self.has_failed or not request.startswith(PRODUCE_API_KEY):
            return request
        self.has_failed = True
        time.sleep(0.2)  # Time for a second batch to follow it.
        return request.replace(b".rewards", b".nowhere", 1)

    def rewrite_broker_address(self, response):
        broker_address, proxy_address = (
            h.encode() + p.to_bytes(4) for h, p in (self.broker, self.server_address)
        )
        return response.replace(broker_address, proxy_address)


@pytest.mark.parametrize("producer_class", [RecordProducer, PipelinedProducer])
def test_a_rejected_first_batch_is_not_lost(service, brokers, producer_class):
    deployment = service(ONE_ARM, partitions=1)
    TopicAdmin(deployment.config.kafka).create_topics(deployment.config)
    keys = [b"first", b"second", b"third"]
    values = [bytes(600_000)] * 3  # Each takes a batch of its own.
    with FailOnceProxy(brokers) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        producer = producer_class(
            replace(deployment.config.kafka, brokers=f"127.0.0.1:{proxy.server_address[1]}")
        )
        producer.refresh_partition_count()
        producer.send_batches([RecordBatch("rewards", 0, values, keys)])
        producer.flush()
        proxy.shutdown()
    assert proxy.has_failed
    assert [record.key() for record in deployment.read_records("rewards")] == keys
