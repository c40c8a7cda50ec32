"""`banditstream run`, for the in-memory broker.

That broker rejects a member's SyncGroup request if it arrives after the leader's, so the leader's
assignment is delayed.
"""

import runpy
import time
from typing import Any

from faust.assignor import PartitionAssignor

_assign = PartitionAssignor.assign


def _assign_after_delay(*arguments: Any) -> Any:
    time.sleep(0.5)
    return _assign(*arguments)


if __name__ == "__main__":
    PartitionAssignor.assign = _assign_after_delay  # type: ignore[method-assign, assignment]
    runpy.run_module("banditstream", run_name="__main__")
