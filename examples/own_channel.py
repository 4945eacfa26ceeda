"""A sandbox with no network, whose harness carries the records out over its own channel.

    python examples/own_channel.py [JOURNAL_FOLDER]

The host starts the harness, as it might with `docker run -i`. The harness starts the worker and
writes each record as a line of JSON. The host answers with the record's cursor once it is safe.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading

import otel_sandbox as sandbox


def worker() -> None:
    sandbox.install()
    with sandbox.tool_call("simulate"):
        print("step 1 of 3")
        os.abort()


def harness(journal: str) -> None:
    environment = {
        **os.environ,
        "OTEL_SANDBOX_DIR": journal,
        "OTEL_SANDBOX_PASSTHROUGH": "off",
        "OTEL_LOGS_EXPORTER": "none",
        "OTEL_TRACES_EXPORTER": "none",
    }
    process = subprocess.Popen(
        [sys.executable, __file__, "worker"], env=environment, stdin=subprocess.DEVNULL
    )
    # Reaped at once, so that the relay can learn how it ended.
    threading.Thread(target=process.wait).start()
    records = sandbox.follow(journal)  # After a restart, pass the host's last cursor too.
    for record in records:
        print(record.to_json(), flush=True)
        # What is not acknowledged stays in the journal for `otel-sandbox replay`.
        records.acknowledge(input())


def host(journal: str) -> None:
    argv = [sys.executable, __file__, "harness", journal]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as box:
        for line in box.stdout:
            record = json.loads(line)
            if record["type"] == "span":
                print(f"span {record['name']}: {record['status']}")
            else:
                print(f"{record['event_name'] or record['scope']}: {record['body']}")
            print(record["cursor"], file=box.stdin, flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        worker()
    elif sys.argv[1:2] == ["harness"]:
        harness(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as folder:
            host(sys.argv[1] if sys.argv[1:] else folder)
