"""An OpenAI-style endpoint on this machine. A text's vector counts its letters a, b and c, and one text is refused."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def vector(text):
    return [float(text.count(letter)) for letter in "abc"]


class Endpoint(ThreadingHTTPServer):
    """`faults` are answered first, each a status and headers. `extra` is added to every vector."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.texts, self.requests, self.faults, self.extra = [], [], [], []
        self.is_open = threading.Event()
        self.is_open.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.is_open.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, self.headers["authorization"], request.get("model")))
        self.server.is_open.wait()
        status, headers = self.server.faults.pop(0) if self.server.faults else (200, {})
        status = 400 if "refused" in request["input"] else status
        answer = {"error": {"message": "not now"}}
        if status == 200:
            self.server.texts += request["input"]
            data = [{"index": n, "embedding": vector(t) + self.server.extra} for n, t in enumerate(request["input"])]
            answer = {"data": data[::-1]}
        body = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (headers | {"content-length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
