"""Starts Python programs by fork from a preloaded process, which saves two CPU seconds each.

They share one hash seed and skip the interpreter's finalization, so some tests must use `Popen`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["__main__", "forking", "preload"])


class ForkedProcess:
    """A subset of `Popen`, for a Python script or `-m` module. Output goes to named files."""

    def __init__(self, command, *, cwd, env, stdout, stderr):
        self.args = command
        arguments = list(map(str, command[1:])), cwd, dict(env), stdout.name, stderr.name
        self._process = _CONTEXT.Process(target=_run_program, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if (exit_code := self.poll()) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return exit_code

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run_program(arguments, directory, environment, *output_paths):
    for descriptor, path in enumerate(output_paths, 1):
        with Path(path).open("a") as output:
            os.dup2(output.fileno(), descriptor)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")
