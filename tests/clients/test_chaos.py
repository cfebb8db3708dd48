"""Every chaos scenario, briefly, and the script that starts a local cluster. Both run on MinIO."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from cluster import HOST
from program import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]
SCENARIOS = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/chaos.md").read_text(), re.MULTILINE)


def chaos(binary, *arguments):
    command = [binary.with_name("quire-chaos"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE_SECONDS)


def test_the_docs_list_every_scenario(binary):
    assert re.findall(r"^ +- ([a-z-]+):", chaos(binary, "--help").stdout, re.MULTILINE) == SCENARIOS


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_scenario_passes_its_checks(binary, minio, tmp_path, scenario):
    seed = os.environ.get("QUIRE_TEST_SEED", "1")
    ended = chaos(binary, scenario, "--seed", seed, "--duration=3s", "--minio", minio, "--out", tmp_path)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert f"quire-chaos {scenario} --seed {seed} --duration 3s --lease 2s" in ended.stdout
    assert int(re.search(r"(\d+) acknowledged writes", ended.stdout)[1]) > 4, "those are only the last check's"
    [timeline] = tmp_path.glob("*/timeline.html")
    assert ("<rect class='fault'" in timeline.read_text()) == (scenario != "none")


def test_a_run_that_cannot_start_names_the_cause(binary, tmp_path):
    ended = chaos(binary, "none", "--minio", tmp_path / "absent", "--out", tmp_path)
    assert ended.returncode == 1 and "absent: No such file" in ended.stderr


def test_the_local_cluster_starts_stops_and_keeps_its_data(program, minio):
    environment = program.having(QUIRE_BIN=program.binary, CLUSTER_HOST=HOST, QUIRE_LEASE="2s").environment

    def bash(script):
        command = ["bash", "-ec", script, "bash", ROOT / "deploy/cluster", program.binary]
        ended = subprocess.run(command, cwd=program.folder, env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    start = 'settings=$("$1" start); eval "$settings"; '
    try:
        status = bash(start + '"$2" sql -c "CREATE TABLE t AS SELECT 7 AS n"; "$2" cluster status; "$1" stop')
        assert len(set(re.findall(rf"{HOST}:\d+", status))) == 8
        assert bash(start + '"$2" sql --format csv -c "SELECT n FROM t"') == "n\n7\n"
    finally:
        bash('"$1" stop')
    assert not any(Path("/proc", file.read_text().strip(), "exe").exists() for file in program.folder.glob("*/*.pid"))
