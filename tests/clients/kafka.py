"""A Kafka cluster for tests: librdkafka's mock, or the brokers that KAFKA_BROKERS names; and a front for the mock."""

import json
import os
import socket
import struct
import threading
import uuid
from contextlib import ExitStack, suppress

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from program import PATIENCE_SECONDS

PARTITIONS = 4
FETCH, METADATA, FIND_COORDINATOR, SASL_HANDSHAKE, API_VERSIONS = 1, 3, 10, 17, 18


class Kafka(ExitStack):
    """One new topic, and one new group."""

    def __init__(self, may_be_real=True):
        super().__init__()
        self.topic, self.group = f"sales-{uuid.uuid4().hex}", f"group-{uuid.uuid4().hex}"
        self.brokers = may_be_real and os.environ.get("KAFKA_BROKERS")
        # A short session makes the mock's rebalances short, but it has to outlast the first, which takes 3 s.
        self.session_ms = 6000 if self.brokers else 4000
        if self.brokers:
            admin = AdminClient({"bootstrap.servers": self.brokers})
            admin.create_topics([NewTopic(self.topic, PARTITIONS)])[self.topic].result()
            self.callback(lambda: admin.delete_topics([self.topic])[self.topic].result())
        else:
            self.mock = Producer({"test.mock.num.brokers": 1, "log_level": 0})
            [broker] = self.mock.list_topics(self.topic, PATIENCE_SECONDS).brokers.values()
            self.brokers = f"{broker.host}:{broker.port}"

    def producer(self, **settings):
        named = {name.replace("_", "."): value for name, value in settings.items()}
        return Producer({"bootstrap.servers": self.brokers, "enable.idempotence": True} | named)

    def send(self, messages, producer=None, **where):
        """Each is a key and a value. A dictionary is sent as JSON."""
        producer = self.producer() if producer is None else producer
        for key, value in messages:
            producer.produce(self.topic, json.dumps(value) if isinstance(value, dict) else value, key, **where)
        assert producer.flush(PATIENCE_SECONDS) == 0

    def committed(self):
        """The group's offsets, as a lag tool would read them."""
        consumer = Consumer({"bootstrap.servers": self.brokers, "group.id": self.group})
        found = consumer.committed([TopicPartition(self.topic, n) for n in range(PARTITIONS)], PATIENCE_SECONDS)
        consumer.close()
        return {str(one.partition): one.offset for one in found}

    def definition(self, into, brokers=None, settings=None, name="feed"):
        settings = {"session.timeout.ms": self.session_ms, "heartbeat.interval.ms": 200} | (settings or {})
        listed = ", ".join(f"'{name}' = '{value}'" for name, value in settings.items())
        return f"""DEFINE KAFKA CONSUMER {name} FROM '{brokers or self.brokers}' TOPIC '{self.topic}'
            GROUP '{self.group}' FORMAT json {into} WITH ({listed})"""


class Front(ExitStack):
    """Stands before the mock, for what that lacks: TLS, SASL PLAIN, outages, aborts, and new partitions."""

    def __init__(self, kafka, tls=None, login=None):
        super().__init__()
        self.behind, self.tls, self.login = int(kafka.brokers.rpartition(":")[2]), tls, login
        self.is_up, self.partitions = True, PARTITIONS
        # The partition and the first offset of each batch whose transaction was aborted.
        self.aborted = set()
        self.listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self.listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.callback(self.listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self.listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError, struct.error), ExitStack() as sockets:
            sockets.enter_context(client)
            client = sockets.enter_context(self.tls.wrap_socket(client, server_side=True)) if self.tls else client
            mock = sockets.enter_context(socket.create_connection(("127.0.0.1", self.behind)))
            is_admitted = not self.login
            while (request := _receive(client)) and self.is_up:
                kind, version = struct.unpack_from(">hh", request)
                if kind == SASL_HANDSHAKE:
                    _send(client, request[4:8] + struct.pack(">hih", 0, 1, 5) + b"PLAIN")
                    if not (is_admitted := _receive(client).split(b"\0")[1:] == [*map(str.encode, self.login)]):
                        return
                    _send(client, b"")
                elif is_admitted or kind == API_VERSIONS:
                    _send(mock, request)
                    reply = self._rewritten(kind, version, _receive(mock))
                    _send(client, self._with_aborts(reply) if kind == FETCH and _reads_committed(request) else reply)
                else:
                    return

    def _rewritten(self, kind, version, reply):
        if kind == API_VERSIONS and version < 3 and reply[4:6] == b"\0\0":
            (count,) = struct.unpack_from(">i", reply, 6)
            known = {api: span for api, *span in struct.iter_unpack(">hhh", reply[10 : 10 + 6 * count])}
            # Version 2 of a topic's metadata ends with its partitions. With no API 36, SASL's tokens come bare.
            known |= {FETCH: (0, 4), METADATA: (0, 2), SASL_HANDSHAKE: (0, 0)}
            listed = b"".join(struct.pack(">hhh", api, *span) for api, span in sorted(known.items()))
            return reply[:6] + struct.pack(">i", len(known)) + listed + reply[10 + 6 * count :]
        if kind in (METADATA, FIND_COORDINATOR):
            reply = reply.replace(*(b"127.0.0.1" + struct.pack(">i", port) for port in (self.behind, self.port)))
        each = 26
        start = len(reply) - each * PARTITIONS
        if kind == METADATA and reply[start - 4 : start] == struct.pack(">i", PARTITIONS):
            return reply[: start - 4] + struct.pack(">i", self.partitions) + reply[start:][: each * self.partitions]
        return reply

    def _with_aborts(self, reply):
        """The mock gives one batch of a partition at a time, and lists no aborted transaction."""
        start = 14 + struct.unpack_from(">h", reply, 12)[0] + 4
        done, rest = reply[:start], reply[start:]
        while rest:
            partition, length = struct.unpack_from(">i22xi", rest)
            head, batch, rest = rest[:22], rest[26 : 30 + max(length, 0)], rest[30 + max(length, 0) :]
            offset, producer = struct.unpack_from(">q35xq", batch, 4) if length > 0 else (None, None)
            is_aborted = (partition, offset) in self.aborted
            done += head + (struct.pack(">iqq", 1, producer, offset) if is_aborted else bytes(4)) + batch
        return done


def _reads_committed(fetch):
    (name_length,) = struct.unpack_from(">h", fetch, 8)
    return fetch[10 + name_length + 16] == 1


def _receive(link):
    def exactly(count):
        received = b""
        while len(received) < count:
            if not (more := link.recv(count - len(received))):
                raise ConnectionError
            received += more
        return received

    return exactly(*struct.unpack(">i", exactly(4)))


def _send(link, message):
    link.sendall(struct.pack(">i", len(message)) + message)
