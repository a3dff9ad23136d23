"""Answers admission reviews, and admits the object unchanged whenever anything goes wrong.

kopf's admission handlers are not used: they deny on an exception, keep a memo per reviewed object,
deep-copy every body, and cannot serve a CRD that arrives later without watching all CRDs.
"""

import asyncio
import base64
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web

from sidestep.kube.client import ApiError
from sidestep.kube.webhooks import RETRY_PATH, RETRY_TIMEOUT_SECONDS, TIMEOUT_SECONDS
from sidestep.model.base.record import Json, clip, printable
from sidestep.runtime.metrics import WEBHOOK_FAILURES, WEBHOOK_REQUESTS, WEBHOOK_SECONDS

log = logging.getLogger(__name__)

# A review holds two objects, and the API server takes none over 3 MiB.
MAX_REVIEW_BYTES = 7 << 20
DEADLINE = TIMEOUT_SECONDS - 0.2
_RETRY_DEADLINE = RETRY_TIMEOUT_SECONDS - 0.2


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A webhook's response. The request is denied if `refusal` is set, and admitted otherwise."""

    patch: Sequence[Json] = ()
    warnings: Sequence[str] = ()
    refusal: str = ""


ADMIT = Answer()
# Takes the review's `request`.
Reviewer = Callable[[Json], Awaitable[Answer]]


class _Review(msgspec.Struct):
    request: Json


def admission_app(
    reviewers: Mapping[str, Reviewer], *, synced: asyncio.Event, stopping: asyncio.Event
) -> web.Application:
    """Return the web application for the webhooks. It admits everything until `synced` is set.

    Once `stopping` is set, each answer closes its connection. The API server would otherwise go on using it
    after the Service has dropped this replica, and lose the review that it sends as the process exits.
    """

    async def serve(http: web.Request) -> web.Response:
        try:
            request = msgspec.json.decode(await http.read(), type=_Review).request
        except (msgspec.MsgspecError, RecursionError, ConnectionError) as error:
            raise web.HTTPBadRequest(text=f"not an AdmissionReview: {error}") from None
        reviewer = reviewers.get(http.path)
        answer = await _ask(http.path[1:], reviewer, request) if reviewer and synced.is_set() else ADMIT
        response = web.Response(body=_encode(request.get("uid"), answer), content_type="application/json")
        if stopping.is_set():
            response.force_close()
        return response

    app = web.Application(client_max_size=MAX_REVIEW_BYTES)
    app.router.add_post("/{webhook}", serve)
    return app


async def _ask(name: str, reviewer: Reviewer, request: Json) -> Answer:
    WEBHOOK_REQUESTS.labels(name).inc()
    with WEBHOOK_SECONDS.labels(name).time():
        try:
            async with asyncio.timeout(_RETRY_DEADLINE if name == RETRY_PATH[1:] else DEADLINE):
                return await reviewer(request)
        except Exception as error:
            WEBHOOK_FAILURES.labels(name).inc()
            text = "The %s webhook failed in the namespace %r and admits unchanged"
            if isinstance(error, TimeoutError | ApiError):  # No bug, and common on an overloaded cluster.
                log.warning(f"{text}: %s", name, request.get("namespace"), str(error) or "it ran out of time")
            else:
                log.exception(text, name, request.get("namespace"))
            return ADMIT


def _encode(uid: object, answer: Answer) -> bytes:
    response: Json = {"uid": uid, "allowed": not answer.refusal}
    if answer.refusal:
        response["status"] = {"code": 403, "reason": "Forbidden", "message": printable(answer.refusal)}
    if answer.warnings:
        response["warnings"] = [clip(printable(warning), 1024) for warning in answer.warnings]
    if answer.patch:
        response.update(
            patchType="JSONPatch", patch=base64.b64encode(msgspec.json.encode(answer.patch)).decode()
        )
    return msgspec.json.encode(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )
