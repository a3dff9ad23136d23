"""Warns of a mistyped annotation as a workload is applied, from the review that the quota webhook gets."""

import time

from sidestep.cluster.webhooks import QUOTA_PATH
from sidestep.handlers.admission import Answer
from sidestep.handlers.runtime import Runtime
from sidestep.model import names
from sidestep.model.optin import opt_in
from sidestep.model.record import Json, Ref, our_annotations


async def install(runtime: Runtime) -> None:
    review_quota = runtime.webhooks[QUOTA_PATH]

    async def review(request: Json) -> Answer:
        answer = await review_quota(request)
        body, namespace = request["object"], request["namespace"]
        if answer.refusal or not (annotations := our_annotations(body["metadata"])):
            return answer
        ref = Ref(body["apiVersion"], body["kind"], body["metadata"]["name"], body["metadata"].get("uid", ""))
        warnings = {
            warning
            for annotation in (names.STEERING, names.RESOURCE_CLAIMS)
            for warning in opt_in(
                annotation, [(str(ref), annotations)], namespace, runtime.store, time.time()
            ).warnings
        }
        # A ReplicaSet only repeats its Deployment's annotations.
        if not warnings or body["metadata"].get("ownerReferences"):
            return answer
        for reason, message in () if request.get("dryRun") else warnings:
            runtime.writer.event(ref, namespace, reason, message, warning=True)
        return Answer(warnings=list(dict.fromkeys([*answer.warnings, *sorted(text for _, text in warnings)])))

    runtime.webhooks[QUOTA_PATH] = review
