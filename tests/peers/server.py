"""The life of one peer's process."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tests.peers.polling import eventually

_START_TIMEOUT = 300.0  # Phoenix migrates a database at each start, on a machine that may be busy.
_STOP_TIMEOUT = 30.0


@contextmanager
def scratch_folder(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=f"peer-{name}-") as folder:
        yield Path(folder)


class Server:
    """A process that runs within `with`, and may be killed and started again there."""

    def __init__(
        self,
        argv: Sequence[str | Path],
        *,
        folder: Path,
        is_ready: Callable[[], bool],
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._argv = argv
        self._folder = folder
        self._is_ready = is_ready
        # Nothing else is inherited: the caller's OTEL_* and proxy settings would send data away.
        self._env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(folder), **(env or {})}
        self._log = folder / "server.log"
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def log(self) -> str:
        """What the process printed, over all its starts."""
        return self._log.read_text(errors="replace")

    def start(self) -> None:
        """Start the process, and return once it is ready."""
        assert self._process is None, "already running"
        with self._log.open("ab") as log:
            self._process = process = subprocess.Popen(
                self._argv,
                cwd=self._folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            eventually(
                lambda: process.poll() is not None or self._is_ready(),
                f"{self._argv[0]} to start",
                _START_TIMEOUT,
            )
            if process.returncode is not None:
                raise RuntimeError(f"exited with {process.returncode}:\n{self.log()[-3000:]}")
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """SIGTERM, so that the process writes out its buffers; SIGKILL if it takes too long."""
        if self._process is None:
            return
        try:
            self._process.terminate()
            self._process.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.kill()

    def kill(self) -> None:
        """SIGKILL, and return once the process is gone."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
