"""The examples in README.md and docs/ work.

A page's blocks run in their order, in one empty folder, against one fresh node:
`sql` through `quire sql`, `python` as a script, and of `console` the lines that start with `$ `, through bash.
A line that ends with a backslash goes on. Other blocks, such as `sh` and `text`, are not run.
They find the node by QUIRE_URL and QUIRE_PASSWORD, by libpq's variables, or by API, which is its HTTP address.
A page is skipped from the first block that needs a client which is missing.
"""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from doors import Doors, installed
from program import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PROMPTED = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.MULTILINE)
CLIENT = re.compile(r"\b(?:psql|grpcurl|curl)\b")


def client(name):
    if name == "curl":
        return shutil.which(name) or pytest.skip("there is no curl on PATH")
    return installed(f"bin/{name}")


def command(language, code):
    match language:
        case "sql":
            return ["quire", "sql", "-c", code]
        case "python":
            return [sys.executable, "-c", code]
        case "console":
            return ["bash", "-ec", "\n".join(f"{{ {line}\n}} || exit" for line in PROMPTED.findall(code))]


@pytest.mark.parametrize("page", PAGES)
def test_every_example_of_a_page_succeeds(node, tmp_path_factory, page):
    folder, programs = tmp_path_factory.mktemp("page"), tmp_path_factory.mktemp("bin")
    (programs / "quire").symlink_to(node.program.binary)
    path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = node.quire.having(PATH=path, API=node.http, **Doors(node).variables).environment
    text = (ROOT / page).read_text()
    for block in BLOCK.finditer(text):
        if example := command(block[1], textwrap.dedent(block[2])):
            for name in CLIENT.findall(block[2]):
                if not (programs / name).exists():
                    (programs / name).symlink_to(client(name))
            ended = subprocess.run(
                example,
                cwd=folder,
                env=environment,
                input="",
                capture_output=True,
                text=True,
                timeout=PATIENCE_SECONDS,
            )
            line = text.count("\n", 0, block.start()) + 1
            assert ended.returncode == 0, f"{page}:{line}\n{block[2]}\n{ended.stderr}"
