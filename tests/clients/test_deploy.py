"""The Helm chart, the Compose file and the systemd unit, as far as they can be tried with no container."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from certificates import issue
from doors import output, run
from pods import Pods, api_server, tool
from program import wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/quire"
CLUSTER = "shape=cluster,objectStore.url=s3://bucket/prefix"
EVERYTHING = f"""{CLUSTER},objectStore.credentialsSecret=s3,tls.secret=tls,existingSecret=own,recover=true,ipv6=true,\
reader.autoscaling.enabled=true,indexer.autoscaling.enabled=true,tracing.endpoint=http://collector:4318,tracing.sampleRatio=0.5,\
monitoring.podMonitor=true,monitoring.rules=true,monitoring.dashboard=true,monitoring.labels.release=own,\
image.pullSecrets[0]=pull,env.QUIRE_ACL_BUDGET=2000000,writer.storage.className=fast"""


def rendered(values):
    text = output(
        tool("helm"), "template", "quire", CHART, "--namespace=default", "--kube-version=1.30.0", f"--set={values}"
    )
    return [each for each in yaml.safe_load_all(text) if each]


def custom_kind(kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": spec | {"versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}]},
    }


def test_an_api_server_takes_both_shapes_and_an_upgrade_keeps_the_secrets(tmp_path):
    with api_server(tmp_path) as config:

        def call(name, *arguments, stdin=""):
            return output(
                tool(name), *arguments, stdin=stdin, KUBECONFIG=config, KUBECACHEDIR=tmp_path, HELM_CACHE_HOME=tmp_path
            )

        call("kubectl", "apply", "-f-", stdin=yaml.dump_all(map(custom_kind, ["PodMonitor", "PrometheusRule"])))
        call("kubectl", "wait", "--for=condition=established", "--all", "customresourcedefinitions")
        call("kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
        for values in ["shape=single", CLUSTER, EVERYTHING]:
            call("helm", "lint", "--strict", "--kube-version=1.30.0", CHART, f"--set={values}")
            call(
                "kubectl",
                "apply",
                "--dry-run=server",
                "--warnings-as-errors",
                "-f-",
                stdin=yaml.dump_all(rendered(values)),
            )
        call("helm", "install", "quire", CHART, f"--set={CLUSTER}")
        before = call("kubectl", "get", "secret", "quire", "--output=jsonpath={.data}")
        call("helm", "upgrade", "quire", CHART, f"--set={CLUSTER},image.tag=next,reader.replicas=5")
        assert call("kubectl", "get", "secret", "quire", "--output=jsonpath={.data}") == before
        assert len(set(json.loads(before).values())) == 2


@pytest.mark.parametrize(
    ("values", "named"),
    [("shape=cluster", "objectStore.url"), ("reader.replica=3", "replica"), ("coordinator.replicas=2", "replicas")],
)
def test_the_chart_names_a_wrong_value(values, named):
    ended = run(tool("helm"), "template", "quire", CHART, "--kube-version=1.30.0", f"--set={values}")
    assert ended.returncode == 1 and named in ended.stderr


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
@pytest.mark.parametrize("shape", ["single", "cluster"])
def test_the_rendered_pods_serve_as_local_processes(program, shape):
    if run("unshare", "--map-root-user", "--mount", "true").returncode:
        pytest.skip("this user cannot make a mount namespace, in which the pods' names would resolve")
    store = (
        f"objectStore.url={(program.folder / 'store').as_uri()},reader.replicas=1,tls.secret=tls,tls.peerName=127.0.0.1"
    )
    objects = rendered(f"shape=cluster,{store}" if shape == "cluster" else "shape=single")
    [peers] = [each["spec"] for each in objects if each["metadata"]["name"] == "quire-peers"]
    assert peers["publishNotReadyAddresses"]
    with Pods(program.binary, program.folder, objects) as pods:
        address = pods.addresses["quire-reader-0" if shape == "cluster" else "quire-single-0"]
        (tls := program.folder / "tls").mkdir()
        issue(tls, "tls", "nodes", issue(tls, "ca", "the CA"), hosts=[address])
        for name in ["tls", "ca"]:
            shutil.copy(tls / f"{name}.pem", tls / f"{name}.crt")
        for name in pods.specs:
            pods.start(name)
        wait_for(lambda: all(map(pods.is_ready, pods.specs)), "every pod")
        quire = program.having(QUIRE_PASSWORD=pods.secret("quire", "root-password"), QUIRE_URL=f"grpc://{address}:8815")
        if shape == "cluster":
            quire = quire.having(QUIRE_URL=f"grpc+tls://{address}:8815", QUIRE_TLS_CA=tls / "ca.crt")
        quire("sql", "-c", "CREATE TABLE t AS SELECT 1 AS k; WAIT FOR INDEXER")
        assert len(quire.records("SELECT node FROM system.nodes WHERE live")) == len(pods.specs)
        # With two of three at new addresses, there is a quorum only if their names are resolved again.
        for name in ["quire-coordinator-0", "quire-coordinator-1"] if shape == "cluster" else []:
            pods.move(name)
            wait_for(lambda: all(map(pods.is_ready, pods.specs)), "the moved pod")
        assert quire.records("CREATE TABLE u AS SELECT * FROM t; SELECT * FROM u")[-1] == {"k": 1}


def test_the_compose_file_is_valid():
    variables = {"QUIRE_ROOT_PASSWORD": "p", "MINIO_ROOT_PASSWORD": "a password"}
    services = yaml.safe_load(output(tool("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", **variables))[
        "services"
    ]
    assert (Path(services["quire"]["build"]["context"]) / services["quire"]["build"]["dockerfile"]).is_file()
    assert (
        services["quire"]["environment"]["AWS_SECRET_ACCESS_KEY"]
        == services["minio"]["environment"]["MINIO_ROOT_PASSWORD"]
    )


def test_the_unit_is_valid(binary, tmp_path):
    analyze = shutil.which("systemd-analyze") or pytest.skip("there is no systemd-analyze on PATH")
    (unit := tmp_path / "quire.service").write_text(
        (DEPLOY / "quire.service").read_text().replace("/usr/local/bin/quire", str(binary))
    )
    ended = run(analyze, "verify", unit)
    assert ended.returncode == 0 and "quire.service" not in ended.stderr, ended.stderr
