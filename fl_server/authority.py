"""A federation's own certificate authority, kept in the server's state folder."""

import secrets
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from fedkeel.credentials import (
    SERVER_NAME,
    Credentials,
    key_text,
    new_key,
    pem,
    read_certificate,
    read_key,
)
from fedkeel.disk import make_folder, reading_json, replace_file, write_json
from fedkeel.errors import Reason, Refusal, UserError, invalid
from fl_server.register import INVITATION, Peer, Register

FORMAT = 1
AUTHORITY = "authority.json"
AUTHORITY_LIFE = timedelta(days=30 * 365)
# Valid from long ago, so that a device that boots with no clock still trusts its server.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _name(common: str, generation: int | None = None, unit: str | None = None) -> x509.Name:
    parts = {
        x509.NameOID.ORGANIZATIONAL_UNIT_NAME: unit,
        x509.NameOID.GENERATION_QUALIFIER: None if generation is None else str(generation),
        x509.NameOID.COMMON_NAME: common,
    }
    return x509.Name(x509.NameAttribute(oid, value) for oid, value in parts.items() if value)


def _draft(
    subject: x509.Name, key: CertificatePublicKeyTypes, until: datetime
) -> x509.CertificateBuilder:
    builder = x509.CertificateBuilder().subject_name(subject).public_key(key)
    builder = builder.serial_number(x509.random_serial_number())
    return builder.not_valid_before(_EPOCH).not_valid_after(until)


class Authority:
    def __init__(self, state: Path, certificate: str, key: str, life_s: float) -> None:
        self.register = Register(state)
        self._spent = state / "invitations"
        self._certificate = read_certificate(certificate)
        self._key = read_key(key)
        self._life = timedelta(seconds=life_s)  # Of a client's certificate.
        self._enrolling = threading.Lock()

    @staticmethod
    def create(state: Path, life: timedelta) -> None:
        path = state / AUTHORITY
        if path.exists():
            raise UserError(
                f"{state} already has an authority; use `fedkeel invite` to add devices"
            )
        key, name = new_key(), _name(f"Fedkeel authority {secrets.token_hex(8)}")
        builder = _draft(name, key.public_key(), datetime.now(UTC) + AUTHORITY_LIFE).issuer_name(
            name
        )
        builder = builder.add_extension(
            x509.BasicConstraints(ca=True, path_length=0), critical=True
        )
        content = {
            "certificate": pem(builder.sign(key, hashes.SHA256())),
            "key": key_text(key),
            "life_s": life.total_seconds(),
        }
        write_json(path, FORMAT, content, mode=0o600)

    @classmethod
    def open(cls, state: Path) -> Self | None:
        path = state / AUTHORITY
        if not path.exists():
            return None
        with reading_json(path, FORMAT) as stored:
            return cls(state, stored["certificate"], stored["key"], stored["life_s"])

    def _sign(
        self,
        subject: x509.Name,
        key: CertificatePublicKeyTypes,
        life: timedelta,
        server: bool = False,
    ) -> str:
        uses = x509.oid.ExtendedKeyUsageOID
        # A client has an alternative name too, or TLS might take its common name for a host's.
        alternative = x509.DNSName(SERVER_NAME if server else "client.fedkeel.invalid")
        builder = (
            _draft(subject, key, datetime.now(UTC) + life)
            .issuer_name(self._certificate.subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(
                x509.ExtendedKeyUsage([uses.SERVER_AUTH if server else uses.CLIENT_AUTH]), False
            )
            .add_extension(x509.SubjectAlternativeName([alternative]), critical=False)
        )
        return pem(builder.sign(self._key, hashes.SHA256()))

    def _with_new_key(
        self, subject: x509.Name, life: timedelta, server: bool = False
    ) -> Credentials:
        key = new_key()
        certificate = self._sign(subject, key.public_key(), life, server)
        return Credentials(pem(self._certificate), certificate, key_text(key))

    def server_credentials(self) -> Credentials:
        """Made at each start, with a key that is never stored."""
        return self._with_new_key(_name(SERVER_NAME), AUTHORITY_LIFE, server=True)

    def invite(self, name: str, life: timedelta) -> str:
        generation = self.register.generation(name)
        if generation is None:
            generation = 0
            self.register.enter(name, generation)
        return self._with_new_key(_name(name, generation, INVITATION), life).to_invitation()

    def enrol(self, peer: Peer, request_text: str) -> str:
        """Spend an invitation. It is on the disk as spent before the certificate is given."""
        try:
            request = x509.load_pem_x509_csr(request_text.encode())
            key = request.public_key()
            fits = isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"
            if not (fits and request.is_signature_valid):
                raise ValueError
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            raise invalid("the request must be PKCS #10, signed with its own P-256 key") from None
        path = self._spent / f"{peer.certificate.serial_number:x}.pem"
        with self._enrolling:
            if not path.exists():
                make_folder(self._spent)
                certificate = self._sign(_name(peer.name, peer.generation), key, self._life)
                replace_file(path, certificate.encode())
            certificate = path.read_text()
        if read_certificate(certificate).public_key() != key:
            raise Refusal(Reason.FORBIDDEN, f"the invitation for {peer.name!r} has been used")
        return certificate

    def renew(self, peer: Peer) -> tuple[str, float]:
        """A new certificate if one is due, and the seconds until the next is."""
        left = peer.certificate.not_valid_after_utc - datetime.now(UTC)
        wait = left - self._life * 2 / 3
        if wait > timedelta():
            return "", wait.total_seconds()
        subject, key = _name(peer.name, peer.generation), peer.certificate.public_key()
        return self._sign(subject, key, self._life), self._life.total_seconds() / 3
