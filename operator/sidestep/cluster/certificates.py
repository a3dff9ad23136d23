"""The webhook's certificate, shared between replicas through a Secret."""

import base64
from collections.abc import Sequence

from sidestep.cluster.client import ApiError, Client
from sidestep.cluster.resources import SECRETS
from sidestep.cluster.x509 import KeyPair, self_signed

SECRET = "sidestep-webhook"
LIFETIME = 365 * 24 * 3600


async def shared_certificate(client: Client, namespace: str, hosts: Sequence[str]) -> KeyPair:
    while (secret := await client.get(SECRETS, namespace, SECRET)) is None:
        pair = self_signed(hosts, LIFETIME)
        data = {"tls.crt": pair.certificate.decode(), "tls.key": pair.key.decode()}
        try:
            await client.create(
                SECRETS, {"metadata": {"name": SECRET, "namespace": namespace}, "stringData": data}
            )
        except ApiError as error:
            if error.status != 409:
                raise
    return KeyPair(*(base64.b64decode(secret["data"][key]) for key in ("tls.crt", "tls.key")))
