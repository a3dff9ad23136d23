apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodehealths.sidestep.dev
spec:
  group: sidestep.dev
  scope: Cluster
  names: {kind: NodeHealth, plural: nodehealths, singular: nodehealth, shortNames: [nh], categories: [sidestep]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Since, type: date, jsonPath: .status.since}
        - {name: Domain, type: string, jsonPath: .spec.domain.value}
        - {name: Override, type: string, jsonPath: .spec.override}
        - {name: Basis, type: string, jsonPath: .status.basis, priority: 1}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: Whether the node of the same name, or a zone or pool, can run pods. Most sound nodes have none. Deleting it forgets the node's history.
          properties:
            spec:
              type: object
              description: An admin's word on the node.
              x-kubernetes-validations:
                - {rule: "!has(self.until) || has(self.override)", message: until needs an override}
                - {rule: "has(self.domain) == has(oldSelf.domain) && (!has(self.domain) || self.domain == oldSelf.domain)", message: domain cannot be changed}
              properties:
                override: {type: string, enum: [Quarantine, Trust], description: "Quarantine keeps every opted-in pod away, whatever probes say. Trust stops probes and quarantines."}
                until: {type: string, format: date-time, description: When the override ends; never if not set.}
                note: {type: string, maxLength: 512, description: Why the override was set.}
                clearedAt: {type: string, format: date-time, description: "Set by sidestep clear --node. A new value ends the present quarantine, and keeps the history."}
                domain:
                  type: object
                  description: Set on the record of a zone or pool, which is named domain-HASH.
                  required: [key, value]
                  properties:
                    key: {type: string, maxLength: 317, pattern: '^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$', description: The node label.}
                    value: {type: string, maxLength: 63, pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$', description: Its value on the domain's nodes.}
            status:
              type: object
              description: What Sidestep has found. It is no subresource, so that one write stores a quarantine and a backup restores it.
              properties:
                state: {type: string, enum: [Healthy, Suspect, Quarantined], description: "Suspect means being probed, or failing where no quarantine is possible. Only Quarantined keeps pods off."}
                nodeUID: {type: string, description: The node's UID. A re-created node starts Healthy.}
                scope: &scope
                  type: object
                  description: The pods that are kept away. Empty means every pod.
                  properties:
                    resources: {type: array, items: {type: string}, description: Pods that request one of these extended resources.}
                    deviceClasses: {type: array, items: {type: string}, description: Pods that claim a device of one of these DRA classes.}
                    csiDrivers: {type: array, items: {type: string}, description: Pods with a volume of one of these CSI drivers.}
                    podNetwork: {type: boolean, description: "Pods that use the pod network, which is all but those with hostNetwork."}
                basis: &basis {type: string, enum: [Probe, Pods, Admin], description: "What it rests on: probes, users' pods, or an override."}
                reason: &reason {type: string, description: "Why, in one word."}
                message: &message {type: string, description: "Why, in a sentence."}
                since: {type: string, format: date-time, description: When the state last changed.}
                nextProbeAt: {type: string, format: date-time, description: When it will be probed again.}
                relapses: {type: integer, description: Quarantines in a row that each came within a day of the last. Each doubles the time that the node must keep passing.}
                clearedAt: {type: string, format: date-time, description: The last spec.clearedAt that was acted on.}
                faults:
                  type: array
                  maxItems: 32
                  description: Each established reason to quarantine. The node is released when none is left.
                  items:
                    type: object
                    properties:
                      name: {type: string, description: "The probe that fails, or the kind of evidence."}
                      basis: *basis
                      scope: *scope
                      reason: *reason
                      message: *message
                      since: {type: string, format: date-time, description: When it was established.}
                      controls: {type: array, items: {type: string}, description: The nodes on which the same probe passed meanwhile.}
                      confirmedAt: {type: string, format: date-time, description: "When it was shown again with controls, after repairAfter. Only that earns the node a condition."}
                      expiresAt: {type: string, format: date-time, description: When it ends. Only the basis Pods has this.}
                      intermittent: {type: boolean, description: "The probe fails only now and then, so a release takes many passes in a row."}
                      devices: {type: integer, description: "How many GPUs the check had, if more than one. A pass with fewer does not release the node."}
                doubt:
                  type: object
                  description: Set from a probe's first failure until the verdict, which may never come for a node that is alone in its pool. Meanwhile new pods prefer other nodes.
                  properties:
                    until: {type: string, format: date-time, description: When it ends at the latest.}
                    scope: *scope
                avoidedBy:
                  type: array
                  maxItems: 20
                  description: "Programs that keep failing there and not elsewhere. Their opted-in pods prefer other nodes, whatever this one's state."
                  items:
                    type: object
                    properties:
                      namespace: {type: string, description: The pods' namespace.}
                      program: {type: string, description: "The pods' images, without tags."}
                      since: {type: string, format: date-time, description: When this was found.}
                      expiresAt: {type: string, format: date-time, description: When it ends.}
                      experiment:
                        type: string
                        enum: [Running, Confirmed]
                        description: "Running until the program's pods have succeeded on other nodes. Absent if the entry rests on points, which crashes: Enforce treats as a quarantine for that program."
                      pods: {type: integer, description: How many of its pods failed there in a row. Set only for an experiment.}
                evidence:
                  type: array
                  maxItems: 10
                  description: The last 10 workloads that failed there.
                  items:
                    type: object
                    properties:
                      namespace: {type: string, description: The workload's namespace.}
                      workload: {type: string, description: "The name that a known tool gives it, or else the pods' controller or the pod, as Kind/name."}
                      reason: *reason
                      message: *message
                      pods: {type: integer, description: How many of its pods failed.}
                      at: {type: string, format: date-time, description: When the last one did.}
                probes:
                  type: array
                  maxItems: 12
                  description: The last 12 probes, newest first.
                  items:
                    type: object
                    properties:
                      name: {type: string, description: "built-in, checks, check:NAME, resource:NAME, deviceClass:NAME or probe:NAME."}
                      result: {type: string, enum: [Passed, Failed, Inconclusive], description: Its result.}
                      reason: *reason
                      message: *message
                      at: {type: string, format: date-time, description: When it ended.}
                      seconds: {type: number, description: How long it took.}
                incidents:
                  type: array
                  maxItems: 20
                  description: The last 20 quarantines, newest first.
                  items:
                    type: object
                    properties:
                      firstFailure: {type: string, format: date-time, description: When the first pod or probe failed.}
                      since: {type: string, format: date-time, description: When the quarantine began.}
                      until: {type: string, format: date-time, description: When it ended; not set while it lasts.}
                      reason: *reason
                      basis: *basis
                      scope: *scope
                      mode: {type: string, description: "The mode when it began: Enforce or Observe."}
                      nodes: {type: integer, description: "The nodes that it took out, less those that an earlier open incident counts."}
                      gpus: {type: integer, description: The GPUs that it took out.}
                      podsLost: {type: integer, description: Pods that failed or were stuck there because of the fault.}
                      podsLostAfter: {type: integer, description: "Of those, the ones created after the quarantine began."}
                      podsAvoidable: {type: integer, description: "The lost pods that had opted in and were only observed, and that enforcing would have kept away."}
                      podsSteered: {type: integer, description: Pods that were given an exclusion for it.}
                      distinctPodsSteered: {type: integer, description: "Of those, the ones that no older incident counts, so that these add up across nodes."}
                      evictions: {type: integer, description: Stuck pods that Sidestep evicted from there.}
                      domains: {type: array, items: {type: string}, description: "The node's zone and pool when it began, as KEY=VALUE."}
                countedLost: &counted
                  type: object
                  description: Which pods have been counted, so that a new leader or a Detour counts none twice.
                  properties:
                    until: {type: string, format: date-time, description: All pods from before this time.}
                    pods: {type: array, maxItems: 1000, items: {type: string}, description: The short UIDs of the newest.}
                countedSteered: *counted
