"""A non-blocking connection that carries one request, with or without TLS."""

import errno
import fcntl
import functools
import os
import socket
import termios
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from engines.headers import expanded, overlaid, secret_in, variables_in
from engines.redact import hidden_in_url
from harness.loadgen.protocols import PROTOCOLS
from harness.loadgen.transport.clock import enable_timestamps

if TYPE_CHECKING:
    import ssl

_LONGEST_ERROR = 500
_LONG_VALUE = 12
_HEADERS = {
    "User-Agent": "engine-harness",
    "Connection": "close",
    "Accept-Encoding": "identity",
    "Content-Type": "application/json",
}
_URL_SAFE = "/%:@!$&'()*+,;=?"


class Endpoint:
    """A server's addresses, and each protocol's request headers. Raises OSError or ValueError for a bad URL or key."""

    def __init__(self, url: str, api_key_env: str | None, headers: Mapping[str, str] = {}) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("the URL must start with http:// or https:// and name a host")
        key = secret_in(api_key_env or "")
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"{api_key_env} holds characters that an HTTP header cannot carry")
        given = expanded(headers)
        # What is written out is masked by the caller too, but only here is a message still whole.
        written = [*headers.values(), *hidden_in_url(url)]
        secrets = [key, *map(secret_in, variables_in(headers)), *(each for each in written if len(each) >= _LONG_VALUE)]
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self.host = parts.hostname if parts.hostname.isascii() else parts.hostname.encode("idna").decode()
        self.tls = _tls_context(_certificate_bundle()) if parts.scheme == "https" else None
        port = parts.port or (443 if self.tls else 80)
        found = socket.getaddrinfo(self.host.encode(), port, type=socket.SOCK_STREAM)
        self.addresses: list[tuple[int, Any]] = [(family, address) for family, _, _, _, address in found]
        authority = (f"[{self.host}]" if ":" in self.host else self.host) + (f":{port}" if parts.port else "")
        self._heads: dict[str, bytes] = {}
        for name, protocol in PROTOCOLS.items():
            path = parts.path.rstrip("/") + protocol.route + (f"?{parts.query}" if parts.query else "")
            own = {"Host": authority, **_HEADERS, "Accept": protocol.reader.ACCEPTS, **protocol.headers(key)}
            lines = "".join(f"{header}: {value}\r\n" for header, value in overlaid(own, given).items())
            self._heads[name] = f"POST {quote(path, safe=_URL_SAFE)} HTTP/1.1\r\n{lines}".encode()

    def request(self, protocol: str, body: bytes) -> bytes:
        return b"%bContent-Length: %d\r\n\r\n%b" % (self._heads[protocol], len(body), body)

    def printable(self, message: str) -> str:
        """A server's text without the keys, which it may echo, and without a terminal's control characters."""
        for key in self._secrets:
            escaped = key.replace("\\", "\\\\").replace('"', '\\"')
            for spelling in (key, escaped, escaped.replace("/", "\\/"), quote(key, safe="")):
                message = message.replace(spelling, "[key]")
        return "".join(c if c.isprintable() else " " for c in message[:_LONGEST_ERROR])


def _certificate_bundle() -> str | None:
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    return next(filter(None, map(os.environ.get, names)), None)


@functools.cache
def _tls_context(bundle: str | None) -> "ssl.SSLContext":
    import ssl

    context = ssl.create_default_context(cafile=bundle)
    system = ssl.get_default_verify_paths()
    if not (bundle or system.cafile or system.capath):
        import certifi

        context.load_verify_locations(certifi.where())
    return context


class Connection:
    """TLS runs over memory buffers, so that we read the socket ourselves and get the kernel's timestamps."""

    __slots__ = (
        "_incoming", "_outgoing", "_tcp_open", "address", "awaited", "exchange", "fd", "opened", "ready", "socket",
        "tls", "tries", "unsent",
    )  # fmt: skip

    def __init__(self, endpoint: Endpoint, address: tuple[int, Any], tries: int) -> None:
        self.address, self.tries = address, tries
        self.opened = time.monotonic()
        self.exchange: Any = None
        self.ready = self._tcp_open = False
        self.awaited = False  # its request has left, and no token has come
        self.unsent = memoryview(b"")
        self.tls: ssl.SSLObject | None = None
        if endpoint.tls:
            from ssl import MemoryBIO

            self._incoming, self._outgoing = MemoryBIO(), MemoryBIO()
            self.tls = endpoint.tls.wrap_bio(self._incoming, self._outgoing, server_hostname=endpoint.host)
        self.socket = socket.socket(address[0], socket.SOCK_STREAM)
        self.fd = self.socket.fileno()
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        enable_timestamps(self.socket)
        if (code := self.socket.connect_ex(address[1])) not in (0, errno.EINPROGRESS):
            self.socket.close()
            raise OSError(code, os.strerror(code))

    @property
    def wants_to_write(self) -> bool:
        return not self._tcp_open or bool(self.unsent)

    def establish(self) -> None:
        """Advances the TCP and TLS handshakes as far as it can without blocking."""
        if not self._tcp_open:
            if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            try:
                self.socket.getpeername()
            except OSError:
                return
            self._tcp_open = True
        self.ready = self.tls is None or self._shake_hands(self.tls)

    def _shake_hands(self, tls: "ssl.SSLObject") -> bool:
        from ssl import SSLWantReadError

        try:
            if not (data := self.socket.recv(65536)):
                raise ConnectionError("the server closed the connection during the TLS handshake")
            self._incoming.write(data)
        except BlockingIOError:
            pass
        try:
            tls.do_handshake()
        except SSLWantReadError:
            return False
        finally:
            self.unsent = memoryview(bytes(self.unsent) + self._outgoing.read())
            self.flush()
        return True

    def write(self, request: bytes) -> float:
        """Returns the time just before the first byte was written."""
        if self.tls:
            self.tls.write(request)
            request = bytes(self.unsent) + self._outgoing.read()
        send, view = self.socket.send, memoryview(request)
        sent = time.monotonic()
        try:
            self.unsent = view[send(view) :] or memoryview(b"")
        except BlockingIOError:
            self.unsent = view
        return sent

    def flush(self) -> None:
        try:
            if self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent) :] or memoryview(b"")
        except BlockingIOError:
            pass

    def decrypt(self, data: bytes) -> tuple[bytes, bool]:
        """The plain bytes so far, and whether the server has ended the TLS session."""
        from ssl import SSLWantReadError, SSLZeroReturnError

        assert self.tls
        self._incoming.write(data)
        plain = b""
        try:
            while self._incoming.pending or self.tls.pending():
                if not (piece := self.tls.read(65536)):
                    return plain, True
                plain += piece
        except SSLWantReadError:
            pass
        except SSLZeroReturnError:
            return plain, True
        return plain, False

    def nothing_acknowledged(self, written: int) -> bool:
        """Whether none of the `written` bytes reached the server. Only valid after an orderly close by the server."""
        try:
            waiting = memoryview(fcntl.ioctl(self.fd, termios.TIOCOUTQ, bytes(4))).cast("i")[0]
        except OSError:
            return False
        return waiting + len(self.unsent) >= written
