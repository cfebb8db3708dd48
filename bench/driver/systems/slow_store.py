"""MinIO behind a proxy that adds a delay to each call, and clusters over it."""

import json
import secrets
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from driver import process
from driver.errors import BenchError
from driver.setup import Setup
from driver.systems import quire

DELAY_MS = 20


@dataclass(frozen=True)
class SlowStore:
    setup: Setup
    child: subprocess.Popen[str]
    variables: Mapping[str, str]
    """Those that every node of the cluster gets."""

    def delay(self, milliseconds: int) -> None:
        print(milliseconds, file=self.child.stdin, flush=True)
        _line(self.child)

    def node(self, roles: str, core: int | None = None, **flags: str) -> AbstractContextManager[quire.Quire]:
        """The first to start is to be the coordinator. One that is no reader has no clients."""
        own = {f"QUIRE_{flag.upper()}": value for flag, value in flags.items()} | {"QUIRE_ROLES": roles}
        if "coordinator" in roles:
            own["QUIRE_PEER_ADDR"] = self.variables["QUIRE_COORDINATORS"]
        return quire.start(self.setup, variables={**self.variables, **own}, core=core)


def _line(child: subprocess.Popen[str]) -> str:
    line = child.stdout.readline() if child.stdout else ""
    if not line:
        raise BenchError("MinIO or its proxy has ended")
    return str(line)


@contextmanager
def start(setup: Setup) -> Iterator[SlowStore]:
    minio = process.output([Path(__file__).parents[3] / "deploy" / "minio"]).strip()
    address, proxy, coordinator = (f"127.0.0.1:{port}" for port in process.free_ports(3))
    own = {name: secrets.token_hex(16) for name in ("QUIRE_ROOT_PASSWORD", "QUIRE_CLUSTER_SECRET")}
    with setup.folder("minio") as folder:
        flags = [f"--minio={minio}", f"--folder={folder}", f"--address={address}", f"--proxy={proxy}"]
        # It ends with its input.
        pipe = subprocess.PIPE
        with subprocess.Popen([setup.client, "store", *flags], stdin=pipe, stdout=pipe, text=True) as child:
            store = SlowStore(setup, child, json.loads(_line(child)) | own | {"QUIRE_COORDINATORS": coordinator})
            store.delay(DELAY_MS)
            yield store
            child.communicate()
