"""What the fork server of forking.py loads once, for all the commands that it starts.

Modules that read the environment or the process ID when they are imported must not be loaded here.
"""

import gc
from importlib import import_module

from threadpoolctl import threadpool_limits

from banditstream.engine.warm_up import compile_kernels

for module in (
    "aiohttp.web",
    "banditstream.backtest.study",
    "banditstream.embedded.frames",
    "confluent_kafka.admin",
    "faust.app",
    "faust.transport.drivers.aiokafka",
    "jinja2",
    "prometheus_client",
    "rich.progress",
):
    import_module(module)
threadpool_limits(1)
compile_kernels()
gc.freeze()
