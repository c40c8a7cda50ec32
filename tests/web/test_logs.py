import json
import logging
import os
import pty
import subprocess
import sys

from banditstream_agents.logs import DuplicateFilter

FAILING_SCRIPT = """
import logging
from banditstream_agents.logs import start_logging
start_logging(["hunter2", None, ""])
logging.getLogger("faust").info("chatter")
logging.getLogger("faust").warning("two\\nlines with %s", {"password": "hunter2"})
raise RuntimeError("cannot log in with hunter2")
"""


def test_every_line_is_json_without_secrets_even_in_a_crash():
    result = subprocess.run([sys.executable, "-c", FAILING_SCRIPT], capture_output=True, text=True)
    warning, crash = map(json.loads, result.stderr.splitlines())
    assert (warning["level"], warning["logger"]) == ("warning", "faust")
    assert warning["message"] == "two\nlines with {'password': '***'}"
    assert crash["exception"].endswith("RuntimeError: cannot log in with ***")
    assert result.returncode == 1


def test_a_terminal_gets_text():
    controller_fd, terminal_fd = pty.openpty()
    subprocess.run([sys.executable, "-c", FAILING_SCRIPT], stderr=terminal_fd)
    output = os.read(controller_fd, 10_000).decode()
    os.close(controller_fd)
    os.close(terminal_fd)
    assert "WARNING two" in output
    assert "hunter2" not in output


def test_repeated_kafka_client_messages_are_rate_limited():
    def list_logged_times(name):
        duplicate_filter = DuplicateFilter()
        records = (
            logging.makeLogRecord({"name": name, "msg": f"refused after {t} ms", "created": t})
            for t in range(1, 70)
        )
        return [record.created for record in records if duplicate_filter.filter(record)]

    assert list_logged_times("aiokafka.consumer") == [1, 32, 63]
    assert len(list_logged_times("banditstream_agents.worker")) == 69
