apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: detours.sidestep.dev
spec:
  group: sidestep.dev
  scope: Namespaced
  names: {kind: Detour, plural: detours, singular: detour, shortNames: [dt], categories: [sidestep]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Kind, type: string, jsonPath: .spec.workload.kind}
        - {name: Workload, type: string, jsonPath: .spec.workload.name}
        - {name: Mode, type: string, jsonPath: .status.mode}
        - {name: Avoiding, type: string, jsonPath: .status.summary}
        - {name: Until, type: string, jsonPath: .status.until}
        - {name: Reason, type: string, jsonPath: ".status.nodes[0].reason", priority: 1}
        - {name: Blocked, type: string, jsonPath: '.status.conditions[?(@.type=="EvictionBlocked")].reason', priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: Where one workload's pods have failed. Sidestep writes it; deleting it clears the memory.
          required: [spec]
          properties:
            spec:
              type: object
              description: Whose memory this is.
              required: [workload]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: a Detour cannot be moved to another workload}
              properties:
                workload:
                  type: object
                  description: The top of the pods' controller chain, or the kind Group for a sidestep.dev/group.
                  required: [apiVersion, kind, name]
                  properties:
                    apiVersion: {type: string, description: The workload's API version.}
                    kind: {type: string, description: The workload's kind.}
                    name: {type: string, description: The workload's name.}
                    uid: {type: string, description: The workload's UID; empty for a group.}
            status:
              type: object
              description: The memory. It is no subresource, so that one write stores it and a backup restores it.
              properties:
                mode: {type: string, description: "The mode in force: Enforce, Observe or Disabled."}
                modeSource:
                  type: string
                  maxLength: 512
                  description: What sets that mode, such as the annotated object, a policy, a pause or --mode.
                summary: {type: string, description: "The newest avoided nodes, for kubectl get."}
                until: {type: string, format: date-time, description: When the last record ends.}
                nodes:
                  type: array
                  description: The nodes that are avoided, newest first and 100 at most.
                  maxItems: 100
                  items: &record
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, description: The node's name.}
                      nodeUID: {type: string, description: The node's UID. A re-created node loses its record.}
                      reason: {type: string, maxLength: 128, description: The reason of the newest failure.}
                      message: {type: string, maxLength: 512, description: The message of the newest failure.}
                      failures: {type: integer, minimum: 0, description: How many pods have failed there.}
                      repeats: {type: integer, minimum: 0, description: How often avoidFor has been doubled.}
                      since: {type: string, format: date-time, description: When this round of avoiding began.}
                      lastFailureAt: {type: string, format: date-time, description: When a pod was last counted.}
                      expiresAt: {type: string, format: date-time, description: When the record ends.}
                      revision: {type: string, description: The revision of the pod that was last counted.}
                      earlierRevisions:
                        type: array
                        description: Other revisions that have failed there. Until the node is shown to be at fault, the record binds no others.
                        maxItems: 10
                        items: {type: string}
                      failingSince: {type: string, format: date-time, description: When the present run of failures began. Absent once a pod has started there.}
                      persistent: {type: boolean, description: "Whether that run has lasted 30 s, after which a pod may be made to wait for another node."}
                      leftPodWaiting: {type: boolean, description: "Whether a pod that was expected to fit on other nodes did not, and had to be replaced."}
                      runsElsewhere: {type: boolean, description: Whether the workload has run on a node that it does not avoid.}
                      ranForSeconds:
                        type: integer
                        minimum: 0
                        description: The longest that a counted pod had run before it failed. Absent if none had started.
                      counted:
                        type: array
                        description: Shortened UIDs of counted pods, so that each counts once.
                        items: {type: string}
                ended:
                  type: array
                  description: Records that have ended. They are kept for a day, to recognise a repeat.
                  maxItems: 100
                  items: *record
                backoffs:
                  type: array
                  description: Revisions whose new pods wait behind the gate sidestep.dev/backoff.
                  items:
                    type: object
                    properties:
                      revision: {type: string, description: "The controller's UID, and its controller-revision-hash if any."}
                      template: {type: string, description: Identifies the template. A new one ends the back-off.}
                      delaySeconds: {type: integer, description: How long after a pod's creation its gate lifts.}
                      since: {type: string, format: date-time, description: When this delay was set.}
                provenRevisions:
                  type: array
                  description: Revisions that have started a pod since the failures began, and so are free of maxAvoidedPercent.
                  items: {type: string}
                lastEvictionAt: {type: string, format: date-time, description: When Sidestep last evicted one of its pods.}
                movingUntil:
                  type: string
                  format: date-time
                  description: Until then, a new pod must avoid every node where its revision failed, whatever maxAvoidedPercent says.
                trials:
                  type: array
                  description: Revisions of which one pod is moved, to see whether the node or the workload is at fault. Newest first.
                  maxItems: 10
                  items:
                    type: object
                    properties:
                      revision: {type: string, description: "The controller's UID, and its controller-revision-hash if any."}
                      template: {type: string, description: Identifies a custom controller's template. A new one ends the trial.}
                      node: {type: string, description: The node on which the pod failed.}
                      pod: {type: string, description: The shortened UID of the pod that is moved.}
                      step: {type: string, maxLength: 128, description: The step of starting at which it failed.}
                      reason: {type: string, maxLength: 128, description: The reason of the failure.}
                      message: {type: string, maxLength: 512, description: The message of the failure.}
                      since: {type: string, format: date-time, description: When the trial began.}
                      seenAt: {type: string, format: date-time, description: "When the revision last had pods, to within half an hour."}
                      failedAgainOn: {type: string, description: "Another node on which it failed alike. If set, the workload is at fault."}
                      retried: {type: boolean, description: "The first pod's replacement came back to the node, and is moved in its place."}
                refusals:
                  type: array
                  description: The pods whose last eviction was refused, by the API server or the rate limit, oldest first.
                  maxItems: 100
                  items:
                    type: object
                    required: [podUID, reason]
                    properties:
                      podUID: {type: string, maxLength: 128, description: The pod's UID.}
                      reason: {type: string, maxLength: 128, description: EvictionRefused or RateLimited.}
                      message: {type: string, maxLength: 512, description: "Why, in a sentence."}
                conditions:
                  type: array
                  description: Steering, EvictionBlocked and BackingOff, each with its reason.
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason]
                    properties:
                      type: {type: string, description: The condition's name.}
                      status: {type: string, description: True or False.}
                      reason: {type: string, description: "Why, in one word."}
                      message: {type: string, description: "Why, in a sentence."}
                      lastTransitionTime: {type: string, format: date-time, description: When the status last changed.}
                      observedGeneration: {type: integer, description: The generation that this describes.}
