"""A TCP relay on loopback that can delay, stall and close its connections."""

import contextlib
import queue
import socket
import threading
import time


class Relay:
    """Listens on `port`, and forwards to `target_port`. `delay` is in seconds, each way."""

    def __init__(self, target_port, *, delay=0.0):
        self.delay = delay
        self.connection_count = 0
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._open_connections = []
        self._bytes_until_disconnect = float("inf")
        self._threads = []
        self._start_thread(self._accept_connections)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _shut_down_socket(self._listener)
        self._threads[0].join()
        self._listener.close()
        self.disconnect()
        for thread in self._threads:
            thread.join()

    def stall(self):
        """Stop forwarding on the open connections. New connections are not affected."""
        for _, forwarding_enabled in list(self._open_connections):
            forwarding_enabled.clear()

    def resume(self):
        for _, forwarding_enabled in list(self._open_connections):
            forwarding_enabled.set()

    def disconnect(self):
        for sockets, _ in list(self._open_connections):
            for sock in sockets:
                _shut_down_socket(sock)
        self.resume()

    def disconnect_after(self, byte_count):
        """Disconnect once, after `byte_count` more bytes in either direction."""
        self._bytes_until_disconnect = byte_count

    def _start_thread(self, function, *args):
        thread = threading.Thread(target=function, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                self._start_thread(self._handle_connection, self._listener.accept()[0])

    def _handle_connection(self, client_socket):
        self.connection_count += 1
        with client_socket, contextlib.suppress(OSError), socket.socket() as server_socket:
            server_socket.connect(("127.0.0.1", self._target_port))
            forwarding_enabled = threading.Event()
            forwarding_enabled.set()
            self._open_connections.append(
                entry := ((client_socket, server_socket), forwarding_enabled)
            )
            reply_thread = self._start_thread(
                self._forward_data, server_socket, client_socket, forwarding_enabled
            )
            self._forward_data(client_socket, server_socket, forwarding_enabled)
            reply_thread.join()
            self._open_connections.remove(entry)

    def _forward_data(self, source, sink, forwarding_enabled):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        in_flight = queue.Queue(1024)
        writer = self._start_thread(self._write_delayed_data, in_flight, sink, forwarding_enabled)
        with contextlib.suppress(OSError):
            while forwarding_enabled.wait() and (data := source.recv(1 << 16)):
                self._bytes_until_disconnect -= len(data)
                if self._bytes_until_disconnect < 0:
                    self._bytes_until_disconnect = float("inf")
                    self.disconnect()
                in_flight.put((time.monotonic() + self.delay, data))
        in_flight.put((time.monotonic() + self.delay, b""))
        writer.join()

    def _write_delayed_data(self, in_flight, sink, forwarding_enabled):
        data = True
        while data:
            send_time, data = in_flight.get()
            time.sleep(max(0, send_time - time.monotonic()))
            forwarding_enabled.wait()
            with contextlib.suppress(OSError):
                sink.sendall(data) if data else sink.shutdown(socket.SHUT_WR)


def _shut_down_socket(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
