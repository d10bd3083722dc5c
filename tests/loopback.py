"""A web server on the loopback address whose answers a test sets, faults included."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        server.requests.append((self.path, start))
        answer = server.files.get(self.path, 404)
        if isinstance(answer, int):
            self.send_error(answer)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(answer) - start)
        self.send_header("ETag", f'"{hashlib.sha256(answer).hexdigest()}"')
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(answer) - 1}/{len(answer)}")
        self.end_headers()
        self.wfile.write(answer[start : server.cut_at][: server.most_sent])
        if server.stalls:
            server.closing.wait()

    def do_HEAD(self):
        """As Hugging Face answers."""
        answer = self.server.files.get(self.path)
        if isinstance(answer, int):
            self.send_error(answer)
            return
        self.send_response(404 if answer is None else 200)
        revision = self.path.split("/")[-2]
        self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        self.send_header("Content-Length", len(answer or b""))
        if answer is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("ETag", f'"{hashlib.sha256(answer).hexdigest()}"')
        self.end_headers()

    def log_message(self, *unused):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # by path: bytes, or a status
        self.requests = []  # the path and the first byte of each
        self.cut_at = None  # nothing from this byte on is sent
        self.most_sent = None  # bytes in one answer
        self.ranges, self.stalls = True, False
        self.closing = threading.Event()

    def handle_error(self, *unused):
        """A client may hang up."""


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
