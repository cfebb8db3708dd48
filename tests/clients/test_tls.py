"""TLS and client certificates, with certificates that the test makes."""

import ssl
import urllib.request

import pytest
import requests
from adbc_driver_flightsql import DatabaseOptions

from certificates import issue
from client import Client, refused
from doors import Doors, grpc_row
from program import Node

WHO = "SELECT current_user AS u"


def showing(file):
    return f"--tls-cert={file}.pem", f"--tls-key={file}.key"


@pytest.fixture
def node(program):
    ca, other = issue(program.folder, "ca", "the CA"), issue(program.folder, "other", "another CA")
    for name in ("server", "ada", "nobody"):
        issue(program.folder, name, name, ca)
    issue(program.folder, "expired", "ada", ca, days=-1)
    issue(program.folder, "forged", "ada", other)
    with Node(program, *showing("server"), "--tls-ca=ca.pem") as own:
        own.url = own.start().url.replace("grpc", "grpc+tls")
        own.quire("sql", "--tls-ca=ca.pem", "-c", "DEFINE USER ada")
        yield own


def test_every_port_speaks_tls_and_nothing_else(node):
    ca = node.program.folder / "ca.pem"
    with Client(node.url, options={DatabaseOptions.TLS_ROOT_CERTS.value: ca.read_text()}) as db:
        assert db.value(WHO) == "root"
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.load_verify_locations(ca)
    assert urllib.request.urlopen(node.http.replace("http", "https") + "/readyz", context=trusting).status == 200
    with pytest.raises(Exception, match="(?i)reset|closed|BadStatusLine|\x15"):
        urllib.request.urlopen(node.http + "/readyz")
    node.quire.refusal("sql", "--url", node.url.replace("+tls", ""), "-c", WHO)
    assert "certificate" in node.quire.refusal("sql", "--tls-ca=other.pem", "-c", WHO)


def test_a_certificate_of_the_ca_logs_in_as_its_common_name(node):
    quire = node.quire.having(QUIRE_PASSWORD=None, QUIRE_TLS_CA="ca.pem")
    assert quire.records(WHO, *showing("ada")) == [{"u": "ada"}]
    assert "[28P01]" in quire.refusal("sql", *showing("ada"), "--user=root", "-c", WHO)
    assert "[28P01]" in quire.refusal("sql", *showing("nobody"), "-c", WHO)
    for file in ("expired", "forged"):
        assert "ada" not in quire.refusal("sql", *showing(file), "-c", WHO)
    assert node.quire.records(WHO, "--tls-ca=ca.pem", *showing("ada")) == [{"u": "root"}]
    node.quire("sql", "--tls-ca=ca.pem", "-c", "ALTER USER ada DISABLE")
    assert "[28P01]" in quire.refusal("sql", *showing("ada"), "-c", WHO)


def test_the_other_doors_speak_tls_and_take_a_certificate(node):
    ca, pem, key = (str(node.program.folder / name) for name in ("ca.pem", "ada.pem", "ada.key"))
    root, ada = Doors(node), Doors(node, user="ada", password="")
    for negotiation in ("postgres", "direct"):
        how = {"sslmode": "verify-full", "sslrootcert": ca, "sslnegotiation": negotiation}
        with root.postgres(**how) as first, ada.postgres(sslcert=pem, sslkey=key, **how) as second:
            assert [pg.execute(WHO).fetchone() for pg in (first, second)] == [("root",), ("ada",)]
            first.cancel_safe()
    for how in ({"sslmode": "disable"}, {"sslcert": pem, "sslkey": key, "password": "wrong", "sslmode": "require"}):
        with refused("28P01"):
            root.postgres(**how)
    url = node.http.replace("http", "https")
    assert requests.post(f"{url}/v1/sql", json={"sql": WHO}, verify=ca, cert=(pem, key)).json()["rows"] == [["ada"]]
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "query", "arguments": {"sql": WHO}}}
    accepts = {"Accept": "application/json, text/event-stream"}
    assert "ada" in requests.post(f"{url}/mcp", json=call, headers=accepts, verify=ca, cert=(pem, key)).text
    [reply] = ada.grpc("Execute", {"sql": WHO}, flags=[f"-cacert={ca}", f"-cert={pem}", f"-key={key}"])
    assert grpc_row(reply["rows"][0]) == ["ada"]


def test_an_unusable_file_is_named(program):
    issue(program.folder, "server", "server", issue(program.folder, "ca", "the CA"))
    for certificate, key, blamed in [
        ("missing.pem", "server.key", "missing.pem"),
        ("ca.key", "server.key", "ca.key"),
        ("server.pem", "ca.pem", "ca.pem"),
        ("server.pem", "ca.key", "ca.key"),
    ]:
        assert f"{blamed} cannot be used" in program.refusal("serve", "--tls-cert", certificate, "--tls-key", key)
