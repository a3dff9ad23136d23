"""Runs `sidestep ui` as a user does."""

import contextlib
import os
import select
import subprocess
import sys
from urllib.parse import parse_qsl, urlencode, urlsplit


class Site:
    def __init__(self, printed):
        self.printed = printed
        parts = urlsplit(printed)
        self.origin, self.port = f"{parts.scheme}://{parts.netloc}", parts.port
        self.token = dict(parse_qsl(parts.query))["token"]
        self.process = None

    def url(self, path, **parameters):
        return f"{self.origin}{path}?{urlencode({'token': self.token, **parameters})}"


@contextlib.contextmanager
def running_ui(kubeconfig, *flags):
    """Gives the Site once the command has printed its URL. A traceback fails the test."""
    process = subprocess.Popen(
        [sys.executable, "-m", "sidestep", "ui", *flags],
        env={**os.environ, "KUBECONFIG": str(kubeconfig)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        assert select.select([process.stdout], [], [], 120)[0], "it printed no URL"
        printed = process.stdout.readline().strip()
        assert printed, process.stderr.read()
        site = Site(printed)
        site.process = process
        yield site
    finally:
        process.terminate()
        try:
            errors = process.communicate(timeout=30)[1]
        finally:
            process.kill()
        print(errors)
    assert "Traceback" not in errors
