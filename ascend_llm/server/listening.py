"""Takes the port. That comes before the model is loaded, which can take minutes."""

import errno
import ipaddress
import socket

from ascend_llm.errors import InvalidInputError, check_integer

BACKLOG = 2048


def listen(host: str, port: int, client_timeout: float) -> socket.socket:
    check_integer("--port", port, 0, 65535)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InvalidInputError(
                f"Port {port} on {host} is in use. Stop what holds it, or choose another with --port."
            ) from None
        raise InvalidInputError(
            f"Cannot listen on port {port} of {host!r}: {error}. Check --host and --port."
        ) from None
    # Connections inherit both. Tokens leave at once, and a peer that takes nothing more loses its buffers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * client_timeout))
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
