"""Runs commands and servers. A server never outlives its `with` block."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from driver.errors import BenchError

START_TIMEOUT_SECONDS = 60
STOP_TIMEOUT_SECONDS = 120
COMMAND_TIMEOUT_SECONDS = 3600

Command = Sequence[str | Path]


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """The caller's variables, less those that would reconfigure a system or point a client at another server."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("QUIRE_", "PG", "OTEL_"))}
    return {**kept, "NO_COLOR": "1", **extra}


def output(command: Command, env: Mapping[str, str] | None = None, **popen: Any) -> str:
    """The standard output of a command that must succeed."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command,
            env=environment(env or {}),
            capture_output=True,
            text=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
            check=False,
            **popen,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchError(f"{name} failed: {error}") from error
    if done.returncode != 0:
        raise BenchError(f"{name} exited with {done.returncode}: {done.stderr.strip()}")
    return str(done.stdout)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Server:
    def __init__(self, name: str, child: subprocess.Popen[bytes], log: Path, stop_signal: signal.Signals) -> None:
        self._name = name
        self._child = child
        self._log = log
        self._stop_signal = stop_signal

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not ready():
            self.require_running()
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {START_TIMEOUT_SECONDS} s")
            time.sleep(0.05)

    def require_running(self) -> None:
        if self._child.poll() is not None:
            raise self._failure(f"exited with {self._child.returncode}")

    def peak_resident_bytes(self) -> int:
        return self._counter("status", "VmHWM") * 1024

    def resident_bytes(self) -> int:
        return self._counter("status", "VmRSS") * 1024

    def written_bytes(self) -> int:
        """What it has caused to be sent to the disk."""
        return self._counter("io", "write_bytes")

    def _counter(self, file: str, name: str) -> int:
        self.require_running()
        return int(Path(f"/proc/{self._child.pid}/{file}").read_text().split(f"\n{name}:")[1].split()[0])

    def stop(self) -> str:
        """Requires a clean exit, and returns the log. It may be called again."""
        self._child.send_signal(self._stop_signal)
        try:
            self._child.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise self._failure(f"did not stop within {STOP_TIMEOUT_SECONDS} s") from None
        if self._child.returncode != 0:
            raise self._failure(f"exited with {self._child.returncode}")
        return self._log.read_text(errors="replace")

    def _failure(self, what: str) -> BenchError:
        tail = self._log.read_text(errors="replace").splitlines()[-20:]
        return BenchError("\n".join([f"{self._name} {what}; its log ends:", *tail]))


@contextmanager
def serve(
    command: Command, log: Path, stop_signal: signal.Signals, env: Mapping[str, str], **popen: Any
) -> Iterator[Server]:
    with log.open("wb") as sink:
        # In a process group of its own, Ctrl-C reaches the server only through `stop`.
        child = subprocess.Popen(
            command, env=environment(env), stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, process_group=0, **popen
        )
    server = Server(Path(command[0]).name, child, log, stop_signal)
    try:
        yield server
    finally:
        # If the server died, its log replaces the client's error, which would only say that the connection broke.
        try:
            server.stop()
        finally:
            child.kill()
            child.wait()
