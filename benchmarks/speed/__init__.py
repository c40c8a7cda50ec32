"""The service and its peers, timed on real Kafka. docs/benchmarks.md has the method."""
