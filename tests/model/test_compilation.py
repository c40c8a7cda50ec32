"""Numba's cache of kernels, across a change of the source."""

import subprocess
import sys

KERNEL = """
from banditstream.model.compilation import kernel
from callee import get_value

@kernel
def run_kernel():
    return get_value()

print(run_kernel(), run_kernel.stats.cache_hits.total())
"""
CALLEE = """
from banditstream.model.compilation import subroutine

@subroutine
def get_value():
    return {}
"""


def test_a_kernel_is_compiled_again_only_after_its_callee_changes(tmp_path):
    (script := tmp_path / "caller.py").write_text(KERNEL)
    outputs = []
    for value in (1, 1, 22):
        (tmp_path / "callee.py").write_text(CALLEE.format(value))
        outputs.append(subprocess.check_output([sys.executable, script], text=True).split())
    assert outputs == [["1", "0"], ["1", "1"], ["22", "0"]]
