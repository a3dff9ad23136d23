"""Answers the dry-run pod of `sidestep doctor` in any namespace, and passes the other reviews on."""

from functools import partial

from sidestep.cluster.webhooks import PROBE, PROBE_ANSWER, PROBE_SCOPE
from sidestep.handlers.admission import ADMIT, Answer, Reviewer
from sidestep.handlers.options import Options
from sidestep.handlers.runtime import Runtime
from sidestep.model.record import Json


def reviewers_of(runtime: Runtime) -> dict[str, Reviewer]:
    return {path: partial(_review, runtime, reviewer) for path, reviewer in runtime.webhooks.items()}


async def _review(runtime: Runtime, reviewer: Reviewer, request: Json) -> Answer:
    if _is_probe(request):
        return _answer(runtime.options)
    return await reviewer(request) if runtime.options.watches(request.get("namespace", "")) else ADMIT


def _is_probe(request: Json) -> bool:
    # The quota webhook validates, and so may not answer with a patch.
    dry_pod = request.get("dryRun") and request["kind"]["kind"] == "Pod"
    return bool(dry_pod) and PROBE in (request["object"]["metadata"].get("annotations") or ())


def _answer(options: Options) -> Answer:
    annotations = {PROBE: PROBE_ANSWER}
    if options.filtered:
        annotations[PROBE_SCOPE] = options.scope
    return Answer(
        patch=[
            {"op": "add", "path": "/metadata/annotations/" + key.replace("/", "~1"), "value": value}
            for key, value in annotations.items()
        ]
    )
