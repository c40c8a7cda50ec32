"""Clients that request decisions over Kafka. They import neither Faust, NumPy nor Numba."""

from banditstream.client.asynchronous import AsyncClient
from banditstream.client.blocking import Client
from banditstream.client.decision import Decision

__all__ = ["AsyncClient", "Client", "Decision"]
