"""A TCP proxy on loopback: a Service in front of replicas, or a link that can be cut."""

import contextlib
import itertools
import socket
import threading


class Balancer:
    """Takes `backends` (ports) in turn, and skips those that refuse. Change the list at any time."""

    def __init__(self, *backends):
        self.backends = list(backends)
        self._turn = itertools.count()
        self._open = set()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Drops the open connections."""
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        ports, turn = list(self.backends), next(self._turn)
        with client:
            for offset in range(len(ports)):
                with contextlib.suppress(OSError):
                    with socket.create_connection(
                        ("127.0.0.1", ports[(turn + offset) % len(ports)])
                    ) as server:
                        back = threading.Thread(target=self._pump, args=[server, client], daemon=True)
                        back.start()
                        self._pump(client, server)
                        back.join()
                    return

    def _pump(self, source, sink):
        self._open.add(source)
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                sink.sendall(data)
        self._open.discard(source)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
