"""Wrong clocks at either end. Fedkeel's own clock is replaced; TLS goes by the true time."""

import asyncio
import json
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from structlog.testing import capture_logs

from fedkeel.errors import UserError
from fedkeel.process.address import Address
from fedkeel.protocol import clocks, wire
from fedkeel.protocol.credentials import SERVER_NAME, Credentials, pem, read_certificate, read_key
from fedkeel.v1 import federation_pb2 as pb
from fl_client.connection.identity import Identity
from fl_client.connection.link import Link
from fl_client.metrics import Metrics
from fl_server.identity.authority import Authority
from tests.fl_server.identity.test_identity import DAY, as_client, enrol, own_flags
from tests.support import access
from tests.support.balancer import Balancer
from tests.support.daemons import invoke

YEAR = 365 * DAY
TO_1970 = datetime(1970, 1, 2, tzinfo=UTC) - datetime.now(UTC)
CLOCK = (
    "import datetime as d, pathlib, fedkeel.protocol.clocks as c; "
    "c.now = lambda: d.datetime.now(d.UTC)"
    " + d.timedelta(seconds=float(pathlib.Path({!r}).read_text()))"
)


class Server:
    """A real one, whose clock can be moved."""

    def __init__(self, daemons, ahead=timedelta()):
        self._file = daemons.folder / "clock"
        self.set_clock(ahead)
        if not Authority.open(daemons.state):
            Authority.create(daemons.state, YEAR)
        self.process = daemons.server(prelude=CLOCK.format(str(self._file)))
        self.address = self.process.address

    def set_clock(self, ahead):
        self._file.with_suffix(".new").write_text(str(ahead.total_seconds()))
        self._file.with_suffix(".new").replace(self._file)


def set_own_clock(monkeypatch, ahead):
    monkeypatch.setattr(clocks, "now", lambda: datetime.now(UTC) + ahead)


@asynccontextmanager
async def dialling(address, credentials):
    link = Link(Address.parse(address, "address"), Metrics(), credentials, SERVER_NAME)
    try:
        async with asyncio.timeout(100):
            yield link
    finally:
        await link.close()


async def describe(link):
    request = pb.DescribeRequest(revision=wire.REVISION)
    return await link.call(lambda stubs: stubs.federation.Describe(request))


async def until_logged(text, work):
    """Start `work`, which must go on after it has logged `text`."""
    with capture_logs() as logs:
        task = asyncio.create_task(work)
        while text not in str(logs) and not task.done():
            await asyncio.sleep(0.01)
    assert not task.done(), task.result()
    return task


def test_a_device_whose_clock_is_wrong_enrols_and_says_so(daemons, monkeypatch):
    address = Server(daemons).address

    async def story(folder, invitation):
        identity = Identity(folder, Credentials.from_invitation(invitation))
        async with dialling(address, identity.credentials) as link:
            await identity.enrol(link)
            (await until_logged("the clocks disagree", identity.keep_renewed(link))).cancel()
        async with dialling(address, Identity(folder, None).credentials) as link:
            assert (await describe(link)).federation

    invitations = [access.invite(daemons.state, name, DAY) for name in "ab"]
    for invitation, ahead in zip(invitations, (3 * YEAR, TO_1970), strict=True):
        set_own_clock(monkeypatch, ahead)
        asyncio.run(story(daemons.folder / str(ahead.days), invitation))


def test_a_device_outlasts_a_jump_of_the_servers_clock_but_not_its_own_expiry(daemons, monkeypatch):
    server = Server(daemons)
    credentials = enrol(server.address, access.invite(daemons.state, "a", DAY))

    async def story():
        async with dialling(server.address, credentials) as link:
            server.set_clock(2 * YEAR)
            call = await until_logged("the clocks disagree", describe(link))
            server.set_clock(timedelta())
            assert (await call).federation
            server.set_clock(2 * YEAR)
            set_own_clock(monkeypatch, 2 * YEAR)
            with pytest.raises(Exception, match=r"has expired.*the server's clock says"):
                await describe(link)

    asyncio.run(story())


def test_a_handshake_ends_a_device_only_if_both_ends_find_its_certificate_expired(
    daemons, monkeypatch
):
    server = Server(daemons)
    expired = Credentials.from_invitation(access.invite(daemons.state, "a", -DAY))

    async def waits(address, saying):
        async with dialling(address, expired) as link:
            (await until_logged(saying, describe(link))).cancel()

    async def ends():
        async with dialling(server.address, expired) as link:
            await describe(link)

    with pytest.raises(UserError, match="the invitation expired"):
        asyncio.run(ends())
    with monkeypatch.context() as patch:
        set_own_clock(patch, -YEAR)
        asyncio.run(waits(server.address, "the clocks disagree"))
    server.process.kill()
    asyncio.run(waits(server.address, "waiting for the server"))
    with closing(Balancer(server.address)) as balancer:  # It too hangs up.
        asyncio.run(waits(balancer.address, "waiting for the server"))


def test_a_server_whose_certificate_seems_expired_is_waited_for(daemons, tmp_path):
    Authority.create(tmp_path / "own", DAY)
    authority = Authority.open(tmp_path / "own")
    subject = x509.Name.from_rfc4514_string(f"CN={SERVER_NAME}")
    expired = authority._with_new_key(subject, datetime.now(UTC) - DAY, server=True)
    address = daemons.server(*own_flags(tmp_path, "server", expired)).address

    async def story():
        credentials = Credentials.from_invitation(authority.invite("a", DAY))
        async with dialling(address, credentials) as link:
            (await until_logged("the clocks disagree", describe(link))).cancel()

    asyncio.run(story())


def test_a_server_that_started_in_1970_keeps_its_devices_when_its_clock_is_set(
    daemons, monkeypatch
):
    with monkeypatch.context() as patch:
        set_own_clock(patch, TO_1970)
        Authority.create(daemons.state, YEAR)
        assert "this machine's clock says 1970" in invoke("invite", daemons.state, "b").output
    server = Server(daemons, TO_1970)
    assert "the clock is not set" in server.process.output

    async def story():
        invitation = Credentials.from_invitation(access.invite(daemons.state, "a", DAY))
        identity = Identity(daemons.folder / "a", invitation)
        async with dialling(server.address, invitation) as link:
            await identity.enrol(link)
            server.set_clock(timedelta())
            (await until_logged("certificate renewed", identity.keep_renewed(link))).cancel()
            assert (await describe(link)).federation
        return read_certificate(identity.credentials.certificate).not_valid_after_utc

    assert abs(asyncio.run(story()) - datetime.now(UTC) - YEAR) < DAY


def test_an_authority_with_an_expiry_still_serves_old_devices_and_new(daemons):
    """As release 0.1.0 made them: for 30 years, from the true time or from 1970."""
    Authority.create(daemons.state, YEAR)
    path = daemons.state / "authority.json"
    stored = json.loads(path.read_text())
    name, key = read_certificate(stored["certificate"]).subject, read_key(stored["key"])

    def root(until):
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, clocks.EPOCH, until)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        return pem(builder.sign(key, hashes.SHA256()))

    path.write_text(json.dumps(stored | {"certificate": root(clocks.EPOCH + 30 * YEAR)}))
    address = daemons.server().address
    new = enrol(address, access.invite(daemons.state, "a", DAY))
    old = new._replace(authority=root(datetime.now(UTC) + 30 * YEAR))
    for credentials in (new, old):
        as_client(address, credentials, "a").join()
