"""The examples in README.md and docs/ work.

A page's blocks run in their order, in one empty folder, with QUIRE_URL and QUIRE_PASSWORD set for one fresh node:
`sql` through `quire sql`, `python` as a script, and of `console` the lines that start with `$ `, through bash.
A line that ends with a backslash goes on. Other blocks, such as `sh` and `text`, are not run.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from program import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PROMPTED = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.MULTILINE)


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
    text = (ROOT / page).read_text()
    for block in BLOCK.finditer(text):
        if example := command(block[1], textwrap.dedent(block[2])):
            ended = subprocess.run(
                example,
                cwd=folder,
                env=node.quire.having(PATH=path).environment,
                input="",
                capture_output=True,
                text=True,
                timeout=PATIENCE_SECONDS,
            )
            line = text.count("\n", 0, block.start()) + 1
            assert ended.returncode == 0, f"{page}:{line}\n{block[2]}\n{ended.stderr}"
