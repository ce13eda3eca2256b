"""Finds the servers that this process sends to, and follows the CPU time of those on this machine."""

import contextlib
import functools
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from greenprof._util.patching import Function, Patch, hide_this_frame
from greenprof.results.records.notes import Failures, Note, info, warning

_FINDING = "Following local servers"
_PORTS_HOLD_S = 30.0
_SCAN_DUTY = 0.005  # looking for a server's children reads every process on the machine
_REMOTE = info("remote_server", "This talked to a server on another machine, whose energy is not included.")


class LocalServer:
    """One server's process and its descendants, such as Ollama's runner, from when it was first sent to."""

    def __init__(self, process: psutil.Process, port: int | None) -> None:
        self.name = f"{process.name()} on port {port}" if port else process.name()
        self.is_our_child = any(parent.pid == os.getpid() for parent in process.parents())
        self.cpu_s = 0.0
        self._root, self._next_scan = process, 0.0
        self._is_our_parent = process in psutil.Process().parents()  # its descendants are then not its workers
        self.processes = [process]
        process.cpu_times()  # this raises if it is hidden
        self._start_s = self._total_s(scan=True)

    def sample(self, *, final: bool) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):  # it counts as it was last seen
            total_s = self._total_s(scan=final or time.perf_counter() >= self._next_scan)
            self.cpu_s = max(self.cpu_s, total_s - self._start_s)

    def _total_s(self, *, scan: bool) -> float:
        if scan and not self._is_our_parent:
            began = time.thread_time()
            self.processes = [self._root, *self._root.children(recursive=True)]
            self._next_scan = time.perf_counter() + (time.thread_time() - began) / _SCAN_DUTY
        total_s = 0.0
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                total_s += sum(process.cpu_times()[:4])  # its own, and the children that it reaped
        return total_s


class Servers:
    """Watches what Python's sockets send to, until `stop`. A client written in C, as gRPC's is, is not seen."""

    def __init__(self, failures: Failures, process_id: int | None = None) -> None:
        self.local: dict[int, LocalServer] = {}  # by process id
        self.hidden_ports: list[int] = []
        self.has_remote = False
        self._failures, self._given_id = failures, process_id
        self._seen: set[tuple[str, int]] = set()
        self._lock, self._undo = threading.RLock(), contextlib.ExitStack()

    def start(self) -> None:
        with self._failures.contained(_FINDING):
            if self._given_id:
                self.local[self._given_id] = LocalServer(psutil.Process(self._given_id), None)
                return
            _watches.add(self)
            self._undo.callback(_watches.discard, self)
            for patch in _patches():
                self._undo.enter_context(patch)

    def stop(self) -> None:
        self._undo.close()
        self.sample(final=True)

    def sample(self, *, final: bool = False) -> None:
        for server in list(self.local.values()):
            self._failures.attempt(_FINDING, functools.partial(server.sample, final=final))

    def cpu_s(self, *, only_children: bool = False) -> float:
        return sum(one.cpu_s for one in list(self.local.values()) if one.is_our_child or not only_children)

    def process_ids(self, *, only_children: bool = False) -> set[int]:
        chosen = [one for one in list(self.local.values()) if one.is_our_child or not only_children]
        return {process.pid for server in chosen for process in server.processes}

    def notes(self) -> list[Note]:
        notes = [_REMOTE] if self.has_remote else []
        if self.local:
            names = ", ".join(server.name for server in list(self.local.values()))
            text = f"This talked to a local server ({names}). Its CPU time counts in the energy, but not in cpu_s."
            notes.append(info("local_server", text))
        if self.hidden_ports:
            text = (
                f"This talked to a local server on port {', '.join(map(str, self.hidden_ports))}, whose process is "
                "hidden, so its CPU time is not counted. To count it, run it as the same user, outside a container."
            )
            notes.append(warning("server_hidden", text))
        return notes

    def is_sending(self, connection: socket.socket, host: str, port: int) -> None:
        if (host, port) in self._seen:
            return
        with self._lock, self._failures.contained(_FINDING):
            own_host, own_port = connection.getsockname()[:2]
            if (host, port) in self._seen:  # by another thread, meanwhile
                return
            self._seen.add((host, port))
            if host != own_host and not ipaddress.ip_address(host).is_loopback:
                self.has_remote |= not _Ports.listens_on(own_port)
            elif not _Ports.listens_on(own_port):  # or else this process is the server, and is only answering
                self._add(own_port, port)

    def _add(self, own_port: int, port: int) -> None:
        process = _Ports.owner_of(port)
        if _Ports.listens_on(own_port):
            return
        if process is None:
            self.hidden_ports.append(port)
        elif process.pid != os.getpid() and process.pid not in self.process_ids():
            try:
                server = LocalServer(_first_listener(process, port), port)
                self.local.setdefault(server.processes[0].pid, server)
            except psutil.AccessDenied:
                self.hidden_ports.append(port)


class _Port(NamedTuple):
    process_id: int | None
    is_listening: bool


class _Ports:
    """The machine's TCP ports. Reading them takes milliseconds, so they are kept for a while."""

    _known: dict[int, _Port] = {}  # noqa: RUF012
    _read_at = -_PORTS_HOLD_S

    @classmethod
    def owner_of(cls, port: int) -> psutil.Process | None:
        """Gives the process that has a port, or None if it is hidden."""
        process_id, is_listening = cls._known.get(port, (None, False))
        is_fresh = time.monotonic() - cls._read_at < _PORTS_HOLD_S
        if not (is_fresh and is_listening and process_id and psutil.pid_exists(process_id)):
            cls._read()
            process_id, _ = cls._known.get(port, (None, False))
        return psutil.Process(process_id) if process_id else None

    @classmethod
    def listens_on(cls, port: int) -> bool:
        """Says whether this process was listening on a port when they were last read."""
        return cls._known.get(port) == _Port(os.getpid(), True)

    @classmethod
    def _read(cls) -> None:
        try:
            found: list[tuple[Any, int | None]] = [(one, one.pid) for one in psutil.net_connections("tcp")]
        except psutil.AccessDenied:  # macOS lists only the user's own processes, one by one
            found = []
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error):
                    found += [(one, process.pid) for one in _connections_of(process)]
        ports = [(one.laddr.port, _Port(pid, one.status == psutil.CONN_LISTEN)) for one, pid in found if one.laddr]
        cls._known = dict(sorted(ports, key=lambda pair: pair[1].is_listening))
        cls._read_at = time.monotonic()


def _connections_of(process: Any) -> list[Any]:
    method = "net_connections" if psutil.version_info >= (6,) else "connections"
    return list(getattr(process, method)("tcp"))


def _first_listener(process: psutil.Process, port: int) -> psutil.Process:
    """Gives the process that opened a port, where forked workers share it."""
    with contextlib.suppress(psutil.Error):
        parent = process.parent()
        if parent and parent.pid != os.getpid():
            listening = (one for one in _connections_of(parent) if one.status == psutil.CONN_LISTEN)
            if any(one.laddr.port == port for one in listening):
                return _first_listener(parent, port)
    return process


def _watched(original: Function, is_active: Callable[[], bool]) -> Function:
    @functools.wraps(original)
    def send(connection: socket.socket, *args: Any, **kwargs: Any) -> Any:
        try:
            peer = connection.getpeername()
        except OSError:
            peer = None
        if isinstance(peer, tuple) and is_active() and connection.type == socket.SOCK_STREAM:
            for watch in list(_watches):
                watch.is_sending(connection, *peer[:2])
        try:
            return original(connection, *args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise

    return send


@functools.cache
def _patches() -> list[Patch]:
    import ssl

    # A TLS socket's `sendall` calls its `send`.
    methods = [(socket.socket, "send"), (socket.socket, "sendall"), (ssl.SSLSocket, "send")]
    return [Patch(owner, name, _watched) for owner, name in methods]


_watches: set[Servers] = set()
