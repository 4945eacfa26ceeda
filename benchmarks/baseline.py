"""The baseline: a reader thread that hands each line of stdin to the stock SDK.

    seq 100000 | OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 python -m benchmarks.baseline

It uses the SDK's logger, batch processor and OTLP/HTTP exporter, with a queue that loses nothing.
When all is exported it prints one line of JSON: `lines`, and the `seconds` and `cpu_seconds` from
its first line on. Start-up is left out of both.
"""

from __future__ import annotations

import json
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# The default of 2,048 drops most of a burst.
_QUEUE = 100_000_000


class Result(NamedTuple):
    lines: int
    seconds: float
    cpu_seconds: float


def run(text: bytes, environment: Mapping[str, str]) -> Result:
    """Feeds `text` to the baseline in a process of its own. `environment` names the endpoint."""
    command = [sys.executable, str(Path(__file__).resolve())]
    done = subprocess.run(command, input=text, env=environment, stdout=subprocess.PIPE, check=True)
    return Result(**json.loads(done.stdout))


def main() -> None:
    try:
        from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
        from opentelemetry.logs import SeverityNumber
        from opentelemetry.sdk.logs import LoggerProvider
        from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
    except ImportError:  # their names before 1.46
        from opentelemetry._logs import SeverityNumber
        from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
        from opentelemetry.sdk._logs import LoggerProvider
        from opentelemetry.sdk._logs.export import BatchLogRecordProcessor

    provider = LoggerProvider()
    processor = BatchLogRecordProcessor(OTLPLogExporter(), max_queue_size=_QUEUE)
    provider.add_log_record_processor(processor)
    logger = provider.get_logger("baseline.stdout")
    count = 0

    def read() -> None:
        nonlocal count
        for line in sys.stdin.buffer:
            logger.emit(
                timestamp=time.time_ns(),
                severity_number=SeverityNumber.INFO,
                severity_text="INFO",
                body=line.rstrip(b"\n").decode(errors="backslashreplace"),
                attributes={"log.iostream": "stdout"},
            )
            count += 1

    sys.stdin.buffer.peek(1)
    began, cpu_began = time.perf_counter(), time.process_time()
    reader = threading.Thread(target=read)
    reader.start()
    reader.join()
    # Shutdown alone gives up after 30 s, and drops what is left.
    provider.force_flush()
    result = Result(count, time.perf_counter() - began, time.process_time() - cpu_began)
    provider.shutdown()
    print(json.dumps(result._asdict()))


if __name__ == "__main__":
    main()
