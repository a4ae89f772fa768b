"""Servers on loopback that the tests can script."""

import asyncio
import base64
import contextlib
import select
import socket
import socketserver
import threading
import time
from typing import ClassVar

from benchmarks.servers.slow_s3 import StoredObject, ThreadedServer


class ThreadedS3(ThreadedServer):
    """An S3 server that logs every request in `requests`, and whose replies a test can script or hold."""

    _running: ClassVar = set()

    def __init__(self, tls=None, hosts=("127.0.0.1",)):
        super().__init__(0, tls, hosts)
        self.requests = []

    def __enter__(self):
        self._running.add(self)
        return super().__enter__()

    def __exit__(self, *error):
        self._running.remove(self)
        super().__exit__(*error)

    def catch_up(self):
        """Wait until the server's thread has handled what was sent to it."""

        async def take_turns():
            for _ in range(6):  # From accepting a connection to replying on it takes several.
                await asyncio.sleep(0)

        if self._thread.is_alive():  # A forked child has none of its parent's threads.
            asyncio.run_coroutine_threadsafe(take_turns(), self._loop).result()

    @classmethod
    def let_all_catch_up(cls):
        for server in cls._running:
            server.catch_up()

    def clear_log(self):
        """Forget the requests so far, with those that a client has sent and not waited for."""
        self.catch_up()
        self.requests.clear()
        self.counts.clear()

    def respond(self, request):
        self.requests.append(request)
        different = len(set(self.unanswered.values()))  # Hedges of one object count once.
        self.counts["most objects at once"] = max(self.counts["most objects at once"], different)
        return super().respond(request)

    def put(self, files, prefix="train/"):
        for key, body in files.items():
            self.objects[prefix + key] = body if isinstance(body, StoredObject) else StoredObject(body)

    def script(self, *steps):
        """Script the next replies. A step is a reply, a dict of changes to the normal reply, or None."""
        remaining = list(steps)

        def intercept(request):
            step = remaining.pop(0) if remaining else None
            return self.changed(request, **step) if isinstance(step, dict) else step

        self.intercept = intercept

    def hold_until(self, condition):
        """Hold all replies until `condition()` is true."""
        self.is_holding = lambda: not condition()

    def hold_until_in_flight(self, count):
        """Hold all replies until `count` objects are requested at once, for at most 30 seconds."""
        deadline = time.monotonic() + 30
        self.hold_until(lambda: self.counts["most objects at once"] >= count or time.monotonic() > deadline)

    def wait_until_idle(self):
        """Wait until no request is open, and no new one has come for a while."""
        deadline = time.monotonic() + 60
        while True:
            count, was_idle = len(self.requests), not self.unanswered
            time.sleep(0.3 if was_idle else 0.01)
            self.catch_up()
            if was_idle and len(self.requests) == count:
                return
            assert time.monotonic() < deadline, "the client keeps requests open"

    def hold_until_in_flight_and_linger(self, size):
        """Hold replies until `size` objects are requested at once, and a little longer to catch any more."""
        deadline = time.monotonic() + 8

        def is_holding():
            nonlocal deadline
            if self.counts["most objects at once"] >= size:
                deadline = min(deadline, time.monotonic() + 0.6)
            return time.monotonic() < deadline

        self.is_holding = is_holding

    def changed(self, request, **changes):
        """Return the normal reply to `request`, with some of its fields changed."""
        response = self.answer(request)
        vars(response).update(changes)
        return response

    def gets(self, key):
        return sum(request.key == key for request in self.requests)


@contextlib.contextmanager
def tcp_server(handle):
    """Run a server that calls `handle(socket)` for each connection, and yield its port."""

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
    """Run an HTTP proxy that forwards everything to one loopback port. Yield its port and request log."""
    request_log = []

    def handle(client):
        head = client.recv(65536)
        method, target, _ = head.decode().split(" ", 2)
        request_log.append(f"{method} {target}")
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
        yield proxy_port, request_log
