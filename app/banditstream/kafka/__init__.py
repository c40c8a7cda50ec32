"""The service's Kafka layer: topics, producers, consumers, changelog, global store and queries."""
