"""Servers on loopback that the tests can script."""

import base64
import contextlib
import select
import socket
import socketserver
import threading
import time

from benchmarks.slow_s3 import Stored, Threaded


class ThreadedS3(Threaded):
    """Keeps every request in `requests`. `script` decides the next replies."""

    def __init__(self, tls=None, hosts=("127.0.0.1",)):
        super().__init__(0, tls, hosts)
        self.requests = []

    def respond(self, request):
        self.requests.append(request)
        different = len(set(self.unanswered.values()))  # A reply that is held for long gets a hedge.
        self.counts["most objects at once"] = max(self.counts["most objects at once"], different)
        return super().respond(request)

    def put(self, files, prefix="train/"):
        for key, body in files.items():
            self.objects[prefix + key] = body if isinstance(body, Stored) else Stored(body)

    def script(self, *steps):
        """Each step is a reply, or changes to the faultless reply. After the last, all is well."""
        left = list(steps)

        def intercept(request):
            step = left.pop(0) if left else None
            return self.changed(request, **step) if isinstance(step, dict) else step

        self.intercept = intercept

    def wait_for_a_crowd(self, size):
        """Hold replies until so many requests are open, as a busy machine can outlast any fixed delay."""
        deadline = time.monotonic() + 8

        def is_holding():
            nonlocal deadline
            if self.counts["most objects at once"] >= size:  # A little longer, to count one too many.
                deadline = min(deadline, time.monotonic() + 0.6)
            return time.monotonic() < deadline

        self.is_holding = is_holding

    def changed(self, request, **changes):
        response = self.answer(request)
        vars(response).update(changes)
        return response

    def gets(self, key):
        return sum(request.key == key for request in self.requests)


@contextlib.contextmanager
def tcp_server(handle):
    """Calls `handle(socket)` for each connection, and yields the port."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                handle(self.request)

    class Listener(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 256

    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()


@contextlib.contextmanager
def proxy_to(port, login):
    """An HTTP proxy that always leads to one loopback port. Yields its port and what was asked."""
    asked = []

    def handle(client):
        head = client.recv(65536)
        method, target, _ = head.decode().split(" ", 2)
        asked.append(f"{method} {target}")
        if base64.b64encode(login.encode()) not in head:
            client.sendall(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", port)) as origin:
            if method == "CONNECT":
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                origin.sendall(head.replace(target.encode(), b"/" + target.split("/", 3)[3].encode(), 1))
            while ready := select.select([client, origin], [], [], 10)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                (origin if ready[0] is client else client).sendall(data)

    with tcp_server(handle) as proxy_port:
        yield proxy_port, asked
