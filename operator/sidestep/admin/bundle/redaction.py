"""Takes credentials and programs' own output out of free text: messages, errors and logs.

`shapes.py` keeps out the fields that hold them, but a text may quote any of those fields.
"""

import base64
import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

import yaml

from sidestep.admin.bundle.shapes import PLAIN_FLAG, REMOVED
from sidestep.model.base.names import PREFIX
from sidestep.model.base.record import Json, printable

# Shorter values, such as `true` or `enforce`, are ordinary words as well.
_SHORTEST = 8
# Where a pod template or a kubeconfig has whole values that may be secret, and where it has them among words.
_VALUE_FIELDS = {"value", "token", "password", "client-key-data", "client-secret"}
_WORD_FIELDS = {"args", "command", "annotations", "auth-provider"}
_RANDOM_WORD = re.compile(r"[\w+.~-]{12,}")
_URL_LOGIN = re.compile(r"(://)([^\s/]+)(?=@)")

# With these reasons, a container's message is what its program wrote. With others it is the runtime's.
_EXITS = ("Error", "OOMKilled", "Completed")
# The kubelet's events with these reasons quote a command and its output.
_HOOKS = ("FailedPostStartHook", "FailedPreStopHook", "ProbeWarning")
_ADMIN_PROBE = "probe:"
# In Sidestep's and the kubelet's texts, what follows one of these is a program's output or environment.
_OUTPUT = re.compile(
    rf"(\b(?:{'|'.join(_EXITS)}|it exited 0): |\b{_ADMIN_PROBE}[a-z0-9-]+ [^:]{{0,500}}: "
    r"|termination message cannot be read |environment variable "
    r"|(?:Liveness|Readiness|Startup) probe (?:failed|errored)[^:]{0,100}: (?!HTTP|Get )).+",
    re.DOTALL,
)
_PEM = re.compile(r"-----BEGIN [A-Z ]+-----(?:[\sA-Za-z0-9+/=]|\\n)*(?:-----END [A-Z ]+-----)?")
# The first group of each is kept.
_CREDENTIALS = (
    _URL_LOGIN,
    re.compile(r"(?i)(\b(?:bearer|basic) +)[\w+/.~=-]{8,}"),
    re.compile(r"(?i)(\bauthorization: ).+"),
    re.compile(r"(?i)(--[a-z-]{0,30}(?:token|password|secret|key) +)\S+"),
    re.compile(
        r"(?i)((?:token|passw(?:or)?d|secret|credentials?|authorization|signature|\bsig|(?:api|access|private)"
        r"""[_-]?key|key-data)\\?["']? ?[=:] ?)(?:\\?"[^"]*"|'[^']*'|[^\s,;&]+)"""
    ),
    # JWTs, as of ServiceAccounts; the tokens of EKS, GKE, OpenShift and GitHub; and bootstrap tokens.
    re.compile(
        r"()\b(?:(?:eyJ|k8s-aws-v1\.|ya29\.|sha256~|gh[pousr]_)[\w.=-]{8,}|[a-z0-9]{6}\.[a-z0-9]{16}(?![\w.-]))"
    ),
)
_BASE64 = re.compile(r"[A-Za-z0-9+/_]{32,}=*")


class Redactor:
    """Removes the values that it has been shown, plain or encoded, and whatever looks like a credential."""

    def __init__(self, *, public: str = "") -> None:
        """`public` is a value that stays even if a variable has it, such as Sidestep's namespace."""
        self._public = public
        self._secrets: list[str] = []

    def learn(self, body: object) -> None:
        """Remember the variables, arguments and logins anywhere in a pod template or a kubeconfig."""
        found = {value for value in _secrets_in(body) if len(value) >= _SHORTEST} - {self._public}
        forms = {form for value in found for form in _encodings(value)}
        # Longest first, or a value that is part of another would leave the rest of that one.
        self._secrets = sorted(forms.union(self._secrets), key=len, reverse=True)

    def learn_kubeconfig(self, paths: str | None) -> None:
        """Remember the logins of every user in the kubeconfig, and those of the environment's proxies."""
        for path in (paths or os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep):
            with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
                self.learn(yaml.safe_load(Path(path).expanduser().read_bytes()))
        self.learn([value for name, value in os.environ.items() if name.lower().endswith("_proxy")])

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REMOVED)
        text = _OUTPUT.sub(rf"\1{REMOVED}", _PEM.sub(REMOVED, text))
        for pattern in _CREDENTIALS:
            text = pattern.sub(rf"\1{REMOVED}", text)
        return _BASE64.sub(lambda found: REMOVED if _looks_random(found[0]) else found[0], text)

    def data(self, value: object) -> object:
        """Return JSON data with each of its strings redacted."""
        if isinstance(value, dict):
            kept = {**value, "message": REMOVED} if _has_output(value) else value
            return {key: self.data(field) for key, field in kept.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def log(self, log: str) -> str:
        """Return a log with each record redacted. Lines of JSON stay JSON."""
        for secret in self._secrets:
            log = log.replace(secret, REMOVED) if "\n" in secret else log
        return "".join(f"{self._record(line)}\n" for line in _PEM.sub(REMOVED, log).split("\n") if line)

    def _record(self, line: str) -> str:
        if line.startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                record = json.loads(line)
                if record.keys() <= {"time", "level", "logger", "message", "exception"}:
                    return json.dumps(self.data(record))
        return printable(self.text(line))


def _has_output(entry: Json) -> bool:
    """Check whether the entry's `message` may be a program's output, with no words of ours before it."""
    message = str(entry.get("message", ""))
    ran = entry.get("reason") in (*_EXITS, *_HOOKS) or str(entry.get("name")).startswith(_ADMIN_PROBE)
    ours = message.startswith(f"The probe {_ADMIN_PROBE}") or re.fullmatch(r"(exit code \d+)?", message)
    return ran and not ours


def _secrets_in(value: object, field: str = "", *, words: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _secrets_in(child, key, words=words or key in _WORD_FIELDS)
    elif isinstance(value, list | tuple):
        for child in value:
            yield from _secrets_in(child, field, words=words)
    elif isinstance(value, str) and not (str(field).startswith(PREFIX) or PLAIN_FLAG.fullmatch(value)):
        for _, login in _URL_LOGIN.findall(value):
            yield from (unquote(login), unquote(login.partition(":")[2]))
        if field in _VALUE_FIELDS:
            yield value.strip()
        if words or field in _VALUE_FIELDS:
            yield from (word for word in _RANDOM_WORD.findall(value) if re.search(r"\d", word))


def _encodings(value: str) -> Iterator[str]:
    """Yield the value as it is, in JSON, in a URL, and at each of its three alignments in base64."""
    raw = value.encode(errors="replace")
    yield from (value, printable(value), json.dumps(value)[1:-1], quote(raw, safe=""))
    for skipped in range(3):
        whole = raw[skipped:][: (len(raw) - skipped) // 3 * 3]
        yield from (base64.b64encode(whole).decode(), base64.urlsafe_b64encode(whole).decode())


def _looks_random(word: str) -> bool:
    """Check for digits and both cases, which a name, a path or an image's digest seldom has together."""
    return all(re.search(kind, word) for kind in (r"\d", "[a-z]", "[A-Z]"))
