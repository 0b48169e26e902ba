"""Serving a daemon's metrics."""

from prometheus_client import (
    CollectorRegistry,
    ProcessCollector,
    disable_created_metrics,
    start_http_server,
)

from fedkeel.errors import UserError
from fedkeel.transport import Address

# A phase takes from a fraction of a second to hours.
SECONDS = (0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 150, 300, 600, 1800, 3600, 7200, 14_400)


def serve_metrics(registry: CollectorRegistry, address: Address) -> Address:
    """Serve /metrics from a daemon thread. Returns the address, with its port if that was 0."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    ProcessCollector(namespace="fedkeel", registry=registry)
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise UserError(
            f"cannot serve metrics on {address}: {error.strerror}; choose another --metrics address"
        ) from None
    return Address(address.host, server.server_port)
