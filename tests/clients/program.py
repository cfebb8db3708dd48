"""Runs the built `quire`, as a command or as a node on ports that the system picks."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

PASSWORD = "open: sésame"
# Ends a hang. Nothing is asserted about speed.
PATIENCE_SECONDS = 120


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return found


class Program:
    """`quire` in one folder, with none of the user's own settings. A variable given as None is left unset."""

    def __init__(self, binary, folder, **variables):
        self.binary, self.folder = binary, folder
        self.variables = {
            "XDG_STATE_HOME": folder / "state",
            "QUIRE_ROOT_PASSWORD": PASSWORD,
            "QUIRE_PASSWORD": PASSWORD,
            "QUIRE_FLIGHT_ADDR": "127.0.0.1:0",
            "QUIRE_PG_ADDR": "127.0.0.1:0",
            "QUIRE_HTTP_ADDR": "127.0.0.1:0",
        } | variables

    def having(self, **variables):
        return Program(self.binary, self.folder, **self.variables | variables)

    @property
    def environment(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("QUIRE_", "OTEL_"))}
        return {name: str(value) for name, value in (inherited | self.variables).items() if value is not None}

    def run(self, *arguments, stdin=""):
        return subprocess.run(
            [self.binary, *arguments],
            cwd=self.folder,
            env=self.environment,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE_SECONDS,
        )

    def __call__(self, *arguments, stdin=""):
        """The output of a command that must succeed."""
        ended = self.run(*arguments, stdin=stdin)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def refusal(self, *arguments, status=1):
        """The message of a command that must fail."""
        ended = self.run(*arguments)
        assert ended.returncode == status, ended.stdout + ended.stderr
        return ended.stderr

    def records(self, sql, *arguments):
        return [json.loads(line) for line in self("sql", "--format=jsonl", "-c", sql, *arguments).splitlines()]


class Node:
    """`quire serve`. It may be stopped and started again, and then has new ports."""

    def __init__(self, program, *arguments):
        self.program, self.arguments = program, arguments
        self.data, self.log = program.folder / "quire-data", program.folder / "serve.log"
        self.process = None

    def start(self):
        return self.launch().wait_ready()

    def launch(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [self.program.binary, "serve", *self.arguments],
                cwd=self.program.folder,
                env=self.program.environment,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        return self

    def wait_ready(self):
        flight, self.pg, http = wait_for(self._addresses, "the node to start").groups()
        self.url, self.http = f"grpc://{flight}", f"http://{http}"
        return self

    def _addresses(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"ready (?:flight=(\S+) pg=(\S+) )?http=(\S+) ", self.log.read_text())

    @property
    def quire(self):
        return self.program.having(QUIRE_URL=self.url)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE_SECONDS)

    def kill(self):
        self.stop(signal.SIGKILL)

    def segments(self, table) -> list[Path]:
        listed = self.quire.records(f"SELECT path FROM system.segments WHERE table_name = '{table}'")
        return [self.data / "objects" / segment["path"] for segment in listed]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.kill()
            assert "panicked" not in self.log.read_text(), self.log.read_text()
