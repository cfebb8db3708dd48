"""An API server that runs no pods, and local processes that stand in for the pods of a rendered chart."""

import base64
import ipaddress
import itertools
import os
import re
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import requests
import yaml

from certificates import issue
from doors import installed, run
from driver.process import free_ports
from program import wait_for

ADDRESSES = (
    str(ipaddress.ip_address("127.64.0.0") + os.getpid() % 50_000 * 64 + number) for number in itertools.count()
)


def tool(name):
    return installed(f"kubernetes/bin/{name}")


@contextmanager
def running(log, *command, **how):
    with (
        log.open("a") as file,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **how) as child,
    ):
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def api_server(folder):
    """Yields a kubeconfig."""
    (etcd, peers, port), token, config = free_ports(3), secrets.token_hex(16), folder / "kubeconfig"
    issue(folder, "server", "server", issue(folder, "ca", "the CA"))
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "ca.pem")}
    parts = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "own", "user": "own"}}
    config.write_text(
        yaml.dump(
            {f"{kind}s": [{"name": "own", kind: part}] for kind, part in parts.items()} | {"current-context": "own"}
        )
    )
    config.chmod(0o600)
    storage = [f"--{flag}-client-urls=http://127.0.0.1:{etcd}" for flag in ["listen", "advertise"]]
    storage += [f"--listen-peer-urls=http://127.0.0.1:{peers}", "--unsafe-no-fsync"]
    server = f"""--etcd-servers=http://127.0.0.1:{etcd} --secure-port={port} --bind-address=127.0.0.1
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
        --token-auth-file=tokens --tls-cert-file=server.pem --tls-private-key-file=server.key
        --service-account-issuer=own --service-account-key-file=server.pem
        --service-account-signing-key-file=server.key"""
    with (
        running(folder / "etcd.log", tool("etcd"), *storage, cwd=folder),
        running(folder / "api.log", tool("kube-apiserver"), *server.split(), cwd=folder) as child,
    ):

        def is_ready():
            assert child.poll() is None, (folder / "api.log").read_text()
            asked = run(tool("kubectl"), "get", "namespace", "default", KUBECONFIG=config, KUBECACHEDIR=folder)
            return asked.returncode == 0

        wait_for(is_ready, "the API server")
        yield config


class Pods(ExitStack):
    """Each has a loopback address in place of 0.0.0.0, a folder in place of /, and a hosts file in place of DNS."""

    def __init__(self, binary, folder, objects):
        super().__init__()
        self.binary, self.folder, self.specs, self.addresses, self.children = binary, folder, {}, {}, {}
        self.secrets = {each["metadata"]["name"]: each["data"] for each in objects if each["kind"] == "Secret"}
        self.domains = {}
        for each in (each for each in objects if each["kind"] in ("StatefulSet", "Deployment")):
            for number in range(each["spec"].get("replicas", 1)):
                name = f"{each['metadata']['name']}-{number}"
                self.specs[name], self.addresses[name] = each["spec"]["template"]["spec"], next(ADDRESSES)
                if service := each["spec"].get("serviceName"):
                    self.domains[name] = f"{name}.{service}.default.svc"

    def secret(self, name, key):
        return base64.b64decode(self.secrets[name][key]).decode()

    def variables(self, name):
        found, fields = {}, {"metadata.name": name, "status.podIP": self.addresses[name]}
        for each in self.specs[name]["containers"][0]["env"]:
            match each:
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    value = fields[path]
                case {"valueFrom": {"secretKeyRef": reference}}:
                    value = self.secret(**reference)
                case _:
                    value = re.sub(r"\$\((\w+)\)", lambda earlier: found[earlier[1]], each["value"])
                    value = value.replace("0.0.0.0", self.addresses[name])
                    value = re.sub("^/data/", f"{self.folder}/{name}/", re.sub("^/tls/", f"{self.folder}/tls/", value))
            found[each["name"]] = value
        return found

    def start(self, name):
        (hosts := self.folder / "hosts").write_text(
            "".join(f"{self.addresses[pod]} {domain}\n" for pod, domain in self.domains.items())
        )
        private = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-ec",
            'mount --bind "$0" /etc/hosts; exec "$@"',
            hosts,
        ]
        command = [*private, self.binary, *self.specs[name]["containers"][0]["args"]]
        variables = self.variables(name) | {"PATH": os.environ["PATH"]}
        self.children[name] = self.enter_context(running(self.folder / f"{name}.log", *command, env=variables))

    def is_ready(self, name):
        assert self.children[name].poll() is None, (self.folder / f"{name}.log").read_text()
        container = self.specs[name]["containers"][0]
        probe, ports = (
            container["readinessProbe"]["httpGet"],
            {each["name"]: each["containerPort"] for each in container["ports"]},
        )
        try:
            # As the kubelet, it checks no certificate.
            return requests.get(
                f"{probe['scheme']}://{self.addresses[name]}:{ports[probe['port']]}{probe['path']}", verify=False
            ).ok
        except requests.ConnectionError:
            return False

    def move(self, name):
        """Starts it again at another address."""
        self.children[name].kill()
        self.children[name].wait()
        self.addresses[name] = next(ADDRESSES)
        self.start(name)
