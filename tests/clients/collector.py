"""Receives OTLP traces, over HTTP and over gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Collector:
    def __init__(self):
        self.bodies = bodies = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self.http, self.grpc = ThreadingHTTPServer(("127.0.0.1", 0), Handler), grpc.server(ThreadPoolExecutor(1))
        export = grpc.unary_unary_rpc_method_handler(lambda body, _: bodies.append(body) or b"")
        service = grpc.method_handlers_generic_handler(
            "opentelemetry.proto.collector.trace.v1.TraceService", {"Export": export}
        )
        self.grpc.add_generic_rpc_handlers([service])
        self.ports = {"http/protobuf": self.http.server_port, "grpc": self.grpc.add_insecure_port("127.0.0.1:0")}

    def variables(self, protocol):
        endpoint = f"http://127.0.0.1:{self.ports[protocol]}"
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": 50,
        }

    def spans(self, trace=None):
        """Each with its service's name."""
        found = []
        for body in list(self.bodies):
            for sent in ExportTraceServiceRequest.FromString(body).resource_spans:
                [service] = [each.value.string_value for each in sent.resource.attributes if each.key == "service.name"]
                found += [(service, span) for scope in sent.scope_spans for span in scope.spans]
        return [(service, span) for service, span in found if trace in (None, span.trace_id.hex())]

    def __enter__(self):
        threading.Thread(target=self.http.serve_forever).start()
        self.grpc.start()
        return self

    def __exit__(self, *_):
        self.http.shutdown()
        self.http.server_close()
        self.grpc.stop(None)
