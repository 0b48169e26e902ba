"""Who may call: the names that were invited or revoked, and what a caller's certificate says.

Commands write the register while the server runs, and the server reads it on every call.
"""

import hashlib
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from cryptography import x509

from fedkeel.config import MAX_CLIENTS
from fedkeel.credentials import attribute
from fedkeel.disk import reading_json, write_json
from fedkeel.errors import Reason, Refusal

FORMAT = 1
INVITATION = "Fedkeel invitation"  # The organisational unit that marks one.


class Peer(NamedTuple):
    name: str
    generation: int
    invited: bool  # It shows an invitation, not a client's certificate.
    certificate: x509.Certificate


@lru_cache(MAX_CLIENTS)
def _peer(pem: bytes) -> Peer:
    certificate = x509.load_pem_x509_certificate(pem)
    generation = attribute(certificate, x509.NameOID.GENERATION_QUALIFIER)
    return Peer(
        attribute(certificate, x509.NameOID.COMMON_NAME),
        int(generation) if generation.isdecimal() else 0,
        attribute(certificate, x509.NameOID.ORGANIZATIONAL_UNIT_NAME) == INVITATION,
        certificate,
    )


class Register:
    """Revoking a name raises its generation, which voids all that was issued under a lower one."""

    def __init__(self, state: Path) -> None:
        self._folder = state / "names"

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"

    def generation(self, name: str) -> int | None:
        try:
            with reading_json(self._path(name), FORMAT) as entry:
                return int(entry["generation"])
        except FileNotFoundError:
            return None

    def enter(self, name: str, generation: int) -> Path:
        path = self._path(name)
        write_json(path, FORMAT, {"name": name, "generation": generation})
        return path

    def identify(self, context: grpc.aio.ServicerContext[Any, Any], invited: bool = False) -> Peer:
        """The caller, if its certificate still holds. TLS has checked who signed it."""
        peer = _peer(next(iter(context.auth_context()["x509_pem_cert"])))
        what = f"the {'invitation' if peer.invited else 'certificate'} of {peer.name!r}"
        if peer.invited != invited:
            raise Refusal(Reason.FORBIDDEN, f"{what} gives no right to this call")
        # A connection can outlast the certificate that it was made with.
        if datetime.now(UTC) > peer.certificate.not_valid_after_utc:
            raise Refusal(Reason.FORBIDDEN, f"{what} has expired")
        self.check_standing(peer)
        return peer

    def check_standing(self, peer: Peer) -> None:
        if peer.generation < (self.generation(peer.name) or 0):
            raise Refusal(Reason.FORBIDDEN, f"{peer.name!r} has been revoked")
