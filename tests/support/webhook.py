"""Asking whether the webhook answers, and with which certificate."""

import base64
import re
import ssl

from sidestep.kube.webhooks import RETRY_PROBE, retry_probe
from tests.support import build
from tests.support.world import HOME


def answered(kube):
    """Whether the API server got an answer for a dry-run pod. It fails open, so only the answer shows it."""
    pod = kube.create(build.pod("probe", {"sidestep.dev/probe": "asked"}), dryRun="All")
    return pod["metadata"]["annotations"]["sidestep.dev/probe"] == "answered"


def retry_answered(kube):
    """The same for the webhook that grants free retries."""
    return kube.create(retry_probe(), dryRun="All")["metadata"]["annotations"][RETRY_PROBE] == "answered"


def webhook_port(replica):
    """Of one of `World.replicas`."""
    return int(re.findall(r"--webhook-port=(\d+)", " ".join(replica.process.args))[0])


def served(port):
    return ssl.get_server_certificate(("127.0.0.1", port), timeout=30)


def stored(kube):
    secret = kube.get("Secret", "sidestep-webhook", HOME)
    return secret and base64.b64decode(secret["data"]["tls.crt"]).decode()


def bundle(kube, kind="MutatingWebhookConfiguration"):
    hook = kube.get(kind, "sidestep")["webhooks"][0]
    return base64.b64decode(hook["clientConfig"].get("caBundle", "")).decode()
