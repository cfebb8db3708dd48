"""What every workload is given: sizes, programs and folders."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Setup:
    scale: float
    runs: int
    quire: Path
    cache: Path
    """Kept between runs: the peers and the generated data."""
    scratch: Path
    """Deleted after the run. Every database lives here, so that all use the same disk."""

    @property
    def client(self) -> Path:
        return self.quire.with_name("quire-bench-client")

    @property
    def kernels(self) -> Path:
        return self.quire.with_name("quire-bench-kernels")

    @contextmanager
    def folder(self, name: str) -> Iterator[Path]:
        """An empty folder that is deleted when the block ends."""
        with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=self.scratch) as path:
            yield Path(path)
