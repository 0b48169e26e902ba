"""Starting and stopping the server."""

import asyncio
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

import grpc
import structlog

from fedkeel import transport
from fedkeel.config import Config
from fedkeel.disk import claim
from fedkeel.errors import UserError
from fedkeel.monitoring import serve_metrics
from fedkeel.transport import Address
from fedkeel.v1.federation_pb2_grpc import add_FederationServiceServicer_to_server
from fl_server.driver import Driver
from fl_server.first_weights import read_first_weights
from fl_server.ledger import Ledger
from fl_server.metrics import Metrics
from fl_server.reports import Reports
from fl_server.resume import check_resume, stored_settings
from fl_server.service import Service

log = structlog.get_logger()

GRACE_S = 1


@dataclass(frozen=True)
class Options:
    state: Path
    listen: Address
    metrics: Address | None
    stay: bool


async def serve(config: Config, options: Options) -> None:
    """Run until the run is over or a signal comes. Every check precedes the first write."""
    if config.model.classes is None:
        raise UserError('the class list is missing; add classes = ["cat", "dog"] under [model]')
    first_weights = read_first_weights(config)
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)

    with claim(options.state):
        check_resume(options.state, config)
        server = grpc.aio.server(options=transport.SERVER_OPTIONS)
        address = _bind(server, options.listen)
        metrics = Metrics()
        if options.metrics:
            log.info(
                "serving metrics", address=str(serve_metrics(metrics.registry, options.metrics))
            )

        with Ledger.writing(options.state, stored_settings(config)) as ledger:
            driver = Driver(config, options.state, ledger, Reports(metrics), first_weights)
            service = Service(ledger.federation(), driver, metrics, first_weights)
            add_FederationServiceServicer_to_server(service, server)
            await server.start()
            log.info(
                "listening",
                address=str(address),
                federation=ledger.federation(),
                committed=max(driver.core.book.run.version, 0),
            )
            driving = asyncio.create_task(driver.run())
            ends = [stopped] if options.stay else [stopped, driver.finished]
            waits = [asyncio.create_task(end.wait()) for end in ends]
            try:
                await asyncio.wait([driving, *waits], return_when=asyncio.FIRST_COMPLETED)
                driver.wake_all()
                await server.stop(GRACE_S)
                if driving.done():
                    driving.result()
            finally:
                for task in (driving, *waits):
                    task.cancel()
                await asyncio.wait([driving])
    log.info("stopped")


def _bind(server: grpc.aio.Server, address: Address) -> Address:
    # gRPC gives no cause for a failed bind, and counts a name as bound if any of its addresses is.
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
        address = address._replace(host=str(place[0]))
        return address._replace(port=server.add_insecure_port(str(address)))
    except (OSError, RuntimeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "the address cannot be used"
        raise UserError(
            f"cannot listen on {address}: {cause}; stop what holds the port, "
            "or choose another --listen address"
        ) from None
