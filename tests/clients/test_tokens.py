"""Logging in with tokens, from an OpenID Connect issuer that the test runs on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from adbc_driver_flightsql import DatabaseOptions
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from client import Client, refused
from doors import DOORS, Doors
from program import Node, wait_for


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Documents)
        self.url = self.named = f"http://127.0.0.1:{self.server_port}/realm"
        self.key, self.key_id, self.algorithm = rsa.generate_private_key(65537, 2048), "first", "RS256"
        self.fetches = 0

    def documents(self):
        key = jwt.get_algorithm_by_name(self.algorithm).to_jwk(self.key.public_key(), as_dict=True)
        return {
            "/realm/.well-known/openid-configuration": {"issuer": self.named, "jwks_uri": f"{self.url}/keys"},
            "/realm/keys": {"keys": [{"kty": "unheard of"}, key | {"kid": self.key_id}]},
        }

    def token(self, key=None, algorithm=None, **changes):
        claims = {"iss": self.url, "aud": "quire", "sub": "ada", "exp": int(time.time()) + 600} | changes
        claims = {name: value for name, value in claims.items() if value is not None}
        key = None if algorithm == "none" else key or self.key
        return jwt.encode(claims, key, algorithm or self.algorithm, {"kid": self.key_id})


class Documents(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetches += self.path.endswith("keys")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.documents()[self.path]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    with Issuer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def node(program, issuer):
    flags = f"--oidc-issuer={issuer.url}", "--oidc-audience=quire", "--oidc-roles-claim=realm.roles"
    with Node(program, *flags) as own:
        own.start().quire("sql", "-c", "DEFINE ROLE staff; DEFINE USER bob PASSWORD 'right' TENANT 'south'")
        yield own


def ask(node, token, sql="SELECT current_user"):
    with Client(
        node.url, handshake=False, options={DatabaseOptions.AUTHORIZATION_HEADER.value: f"Bearer {token}"}
    ) as db:
        return db.value(sql)


@pytest.mark.parametrize("door", DOORS)
def test_a_token_logs_in_through_each_door(node, issuer, door):
    who, bearer = "SELECT current_user", Doors(node, user="token", password=issuer.token())
    bearer.headers["Authorization"] = f"Bearer {bearer.password}"
    assert bearer.rows(door, who) == Doors(node, user="ada", password=issuer.token()).rows(door, who) == [["ada"]]
    assert Doors(node, user="bob", password="right").rows(door, who) == [["bob"]]


def test_a_token_logs_in_with_the_roles_that_quire_knows(node, issuer):
    token = issuer.token(realm={"roles": ["staff", "unknown", "root", "bob"]})
    assert ask(node, token) == "ada"
    assert ask(node, token, "SELECT current_roles()") == ["staff"]
    with Client(node.url, user="ada", password=token) as db:
        assert db.value("SELECT current_user") == "ada"
    assert node.quire.having(QUIRE_PASSWORD=token).records("SELECT current_user AS u") == [{"u": "ada"}]
    assert issuer.fetches == 1


def test_every_wrong_login_gets_the_same_answer_and_is_recorded(node, issuer):
    tokens = [
        issuer.token(exp=int(time.time()) - 5),
        issuer.token(exp=None),
        issuer.token(nbf=int(time.time()) + 500),
        issuer.token(aud="another"),
        issuer.token(aud=None),
        issuer.token(iss="https://issuer.example"),
        issuer.token(sub="root"),
        issuer.token(sub="staff"),
        issuer.token(algorithm="none"),
        issuer.token("a shared secret that is long enough", "HS256"),
        issuer.token(rsa.generate_private_key(65537, 2048)),
    ]
    logins = [("nobody", "hunter2"), ("bob", "hunter2"), ("bob", issuer.token()), *(("ada", token) for token in tokens)]
    answers = {
        node.quire.having(QUIRE_PASSWORD=secret).refusal("sql", "--user", user, "-c", "SELECT 1")
        for user, secret in logins
    }
    assert len(answers) == 1 and "[28P01]" in answers.pop()
    trail = node.quire.records("SELECT * FROM system.audit WHERE sqlstate = '28P01' ORDER BY logged_at")
    assert [entry["principal"] for entry in trail] == [user for user, _ in logins]
    assert not [secret for _, secret in logins if secret in str(trail) + node.log.read_text()]


def test_a_new_key_is_found_and_the_old_one_ends(node, issuer):
    old = issuer.token()
    assert ask(node, old) == "ada"
    issuer.key, issuer.key_id, issuer.algorithm = ec.generate_private_key(ec.SECP256R1()), "second", "ES256"
    assert ask(node, issuer.token()) == "ada"
    with refused("28P01"):
        ask(node, old)


def test_an_issuer_that_calls_itself_another_is_not_believed(node, issuer):
    issuer.named = "https://issuer.example"
    with refused("28P01"):
        ask(node, issuer.token(iss=issuer.named))
    assert "calls itself" in node.log.read_text()


def test_a_connection_ends_with_its_token_or_its_user(node, issuer):
    expires = int(time.time()) + 5
    with Client(node.url, user="ada", password=issuer.token(exp=expires)) as db:
        wait_for(lambda: time.time() > expires, "the token to expire")
        with refused("28P01"):
            db.run("SELECT 1")
    assert ask(node, issuer.token(sub="bob")) == "bob"
    node.quire("sql", "-c", "ALTER USER bob DISABLE")
    with refused("28P01"):
        ask(node, issuer.token(sub="bob"))


def test_keys_are_not_taken_over_plain_http(program):
    assert "https" in program.refusal("serve", "--oidc-issuer=http://issuer.example", "--oidc-audience=quire")
