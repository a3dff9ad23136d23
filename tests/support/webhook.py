"""Asking whether the webhook answers, and with which certificate."""

import base64
import re
import ssl

from tests.support import build
from tests.support.world import HOME


def answered(kube, probe="probe"):
    """Whether the API server got an answer for a dry-run pod. It fails open, so only the answer shows it."""
    pod = kube.create(build.pod("probe", {f"sidestep.dev/{probe}": "asked"}), dryRun="All")
    return pod["metadata"]["annotations"][f"sidestep.dev/{probe}"] == "answered"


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
