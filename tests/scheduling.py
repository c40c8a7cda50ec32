"""Schedules test files on xdist workers, so that CPU-bound tests run while the others wait.

Tests on Kafka mostly wait, and have timeouts. Two run per core: more would slow each other, and
their processes poll for as long as they live. The remaining workers run CPU-bound files at the
lowest priority, and so use only the idle time.
"""

import os

from xdist.scheduler import LoadFileScheduling

CPU_BOUND_DIRECTORIES = tuple(
    f"tests/{name}/"
    for name in ("backtest", "engine", "files", "model", "schemas", "simulation", "state")
)
_FOREGROUND_WORKER_COUNT = 2 * os.process_cpu_count()


def is_cpu_bound(node_id):
    return node_id.startswith(CPU_BOUND_DIRECTORIES)


class PriorityScheduling(LoadFileScheduling):
    """A worker that has had a CPU-bound file gets no other kind, since its priority cannot rise."""

    def _assign_work_unit(self, node):
        paths = sorted(self.workqueue, key=is_cpu_bound)
        if self.nodes.index(node) >= _FOREGROUND_WORKER_COUNT:
            paths = list(filter(is_cpu_bound, paths))
        if paths:
            self.workqueue.move_to_end(paths[0], last=False)
            super()._assign_work_unit(node)
        else:
            node.shutdown()
