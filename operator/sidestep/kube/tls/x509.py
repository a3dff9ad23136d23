"""Self-signed serving certificates."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sidestep.kube.clock import SYSTEM_CLOCK


class KeyPair(NamedTuple):
    """A certificate and its private key, both in PEM."""

    certificate: bytes
    key: bytes

    @property
    def expires_at(self) -> float:
        return x509.load_pem_x509_certificate(self.certificate).not_valid_after_utc.timestamp()

    @property
    def hosts(self) -> frozenset[str]:
        extensions = x509.load_pem_x509_certificate(self.certificate).extensions
        names = (e.value for e in extensions if isinstance(e.value, x509.SubjectAlternativeName))
        return frozenset(str(name.value) for group in names for name in group)

    def covers(self, hosts: Sequence[str]) -> bool:
        return {str(_general_name(host).value) for host in hosts} <= self.hosts


def checked_pair(certificate: bytes, key: bytes) -> KeyPair | None:
    """Return the pair, or None unless both parse and the key belongs to the certificate."""
    try:
        public = x509.load_pem_x509_certificate(certificate).public_key()
        matches = serialization.load_pem_private_key(key, None).public_key() == public
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    return KeyPair(certificate, key) if matches else None


def self_signed(hosts: Sequence[str], lifetime: float, at: float | None = None) -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    serial, now = (
        x509.random_serial_number(),
        datetime.fromtimestamp(SYSTEM_CLOCK.now() if at is None else at, UTC),
    )
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"sidestep-{serial:x}")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(serial)
        .not_valid_before(now - timedelta(hours=1))  # The API server's clock may be behind.
        .not_valid_after(now + timedelta(seconds=lifetime))
        .add_extension(x509.SubjectAlternativeName([_general_name(host) for host in hosts]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    return KeyPair(certificate.public_bytes(pem), private)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
