apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sidesteppolicies.sidestep.dev
spec:
  group: sidestep.dev
  scope: Cluster
  names: {kind: SidestepPolicy, plural: sidesteppolicies, singular: sidesteppolicy, shortNames: [ssp], categories: [sidestep]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Mode, type: string, jsonPath: .spec.mode}
        - {name: Avoid-For, type: string, jsonPath: .spec.avoidFor}
        - {name: Stuck-After, type: string, jsonPath: .spec.stuckAfter}
        - {name: Valid, type: string, jsonPath: '.status.conditions[?(@.type=="Valid")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: An admin's settings. The policy named default applies where no other is named. Policies do not inherit.
          properties:
            spec:
              type: object
              description: The settings.
              default: {avoidFor: 3m, maxAvoidFor: 12h}
              x-kubernetes-validations:
                - rule: >-
                    ![self.avoidFor, self.maxAvoidFor].all(d, d.matches('^([0-9]{1,6}([.][0-9]{1,6})?(ms|s|m|h)){1,4}$'))
                    || (duration(self.avoidFor) >= duration('1s') && duration(self.avoidFor) <= duration(self.maxAvoidFor))
                  message: avoidFor must be at least 1s and at most maxAvoidFor (12h unless set)
              properties:
                mode:
                  type: string
                  enum: [Enforce, Observe, Disabled]
                  default: Enforce
                  description: The strongest mode for those who use this policy. That of default limits everyone.
                namespaceSelector:
                  type: object
                  description: The namespaces that may name this policy; all if empty. Everyone may use default.
                  properties:
                    matchLabels:
                      type: object
                      description: Labels that the namespace must have.
                      maxProperties: 32
                      additionalProperties: {type: string, maxLength: 63}
                    matchExpressions:
                      type: array
                      description: Requirements that must all hold.
                      maxItems: 32
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                            message: In and NotIn need values; Exists and DoesNotExist take none
                        properties:
                          key: {type: string, maxLength: 317, description: The label's key.}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist], description: How the label is tested.}
                          values: {type: array, maxItems: 256, items: {type: string, maxLength: 63}, description: The values for In and NotIn.}
                avoidFor:
                  type: string
                  maxLength: 32
                  default: 3m
                  description: How long a node is avoided. It doubles with each repeat on the same node.
                  x-kubernetes-validations: &duration
                    - rule: self.matches('^([0-9]{1,6}([.][0-9]{1,6})?(ms|s|m|h)){1,4}$')
                      message: must be a duration such as 90s, 3m or 1h30m
                maxAvoidFor:
                  type: string
                  maxLength: 32
                  default: 12h
                  description: The limit of that doubling.
                  x-kubernetes-validations: *duration
                stuckAfter:
                  type: string
                  maxLength: 32
                  default: 2m
                  description: How long a pod must be stuck before its node is blamed.
                  x-kubernetes-validations: *duration
                maxAvoidedPercent:
                  type: integer
                  minimum: 0
                  maximum: 100
                  default: 50
                  description: The share of eligible nodes that a pod may be required to avoid, until a pod of its revision has started. One may always be avoided, and one always stays.
                freeRetries:
                  type: integer
                  minimum: 0
                  maximum: 100
                  default: 3
                  description: How many pods that their nodes never started a Job is not charged for, times its parallelism. 0 turns free retries off.
                eviction:
                  type: object
                  description: "Replacing pods that a bad node keeps from starting or from turning Ready."
                  default: {}
                  properties:
                    enabled: {type: boolean, default: true, description: Whether Sidestep may evict.}
                    maxPerMinute:
                      type: integer
                      minimum: 0
                      maximum: 6000
                      default: 30
                      description: Evictions in any minute, in the whole cluster. Read from default only.
                    extraOwnerKinds:
                      type: array
                      maxItems: 32
                      description: More controllers that recreate an evicted pod, as Kind or Kind.group.
                      items: {type: string, minLength: 1, maxLength: 317}
                rules:
                  type: array
                  maxItems: 32
                  description: Tried in order, before the built-in rules. The first that matches decides.
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name, match, verdict]
                    properties:
                      name: {type: string, minLength: 1, maxLength: 63, description: Shown in explanations.}
                      match:
                        type: object
                        description: All that are given must hold.
                        x-kubernetes-validations:
                          - rule: has(self.podReasons) || has(self.containerReasons) || has(self.exitCodes) || has(self.eventReasons) || has(self.message)
                            message: give at least one of podReasons, containerReasons, exitCodes, eventReasons and message
                        properties:
                          podReasons:
                            type: array
                            minItems: 1
                            maxItems: 32
                            items: {type: string, minLength: 1, maxLength: 128}
                            description: Values of the pod's status.reason.
                          containerReasons:
                            type: array
                            minItems: 1
                            maxItems: 32
                            items: {type: string, minLength: 1, maxLength: 128}
                            description: Reasons for which a container waits, or last exited with an error.
                          exitCodes:
                            type: array
                            minItems: 1
                            maxItems: 32
                            items:
                              type: integer
                              x-kubernetes-validations: [{rule: self != 0, message: exit code 0 is no failure}]
                            description: Codes with which a container last exited.
                          eventReasons:
                            type: array
                            minItems: 1
                            maxItems: 32
                            items: {type: string, minLength: 1, maxLength: 128}
                            description: Reasons of the pod's Warning events.
                          message:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: An RE2 pattern, searched for in the message of what the other fields matched, or in all of the pod's messages.
                      verdict:
                        type: string
                        enum: [Avoid, AvoidIfRunningElsewhere, Ignore]
                        description: What a match means for the pod's node.
                      after:
                        type: string
                        maxLength: 32
                        description: How long the evidence must stand. By default stuckAfter for a pod that still waits, and no time otherwise.
                        x-kubernetes-validations: *duration
                groupBy:
                  type: array
                  maxItems: 8
                  description: Labels and annotations that make pods one workload across runs. Tried in order, before those of the known tools. sidestep.dev/group wins, as does an owner that outlives a run.
                  items:
                    type: object
                    required: [name]
                    x-kubernetes-validations:
                      - {rule: has(self.labels) || has(self.annotations), message: a rule needs labels or annotations}
                    properties:
                      name: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$', description: The first part of the group's name. The values of the labels and then of the annotations follow it.}
                      labels:
                        type: array
                        minItems: 1
                        maxItems: 4
                        items: {type: string, maxLength: 317, pattern: '^([a-z0-9.-]+/)?[A-Za-z0-9_.-]+$'}
                        description: The keys of pod labels that stay the same across runs. A pod must have all of them.
                      annotations:
                        type: array
                        minItems: 1
                        maxItems: 4
                        items: {type: string, maxLength: 317, pattern: '^([A-Za-z0-9.-]+/)?[A-Za-z0-9_.-]+$'}
                        description: The keys of pod annotations that stay the same across runs. A pod must have all of them.
                nodeMatch:
                  type: string
                  enum: [Auto, Hostname, Label]
                  default: Auto
                  description: How a pod names a node to avoid. Auto is Label where Karpenter is installed, and Hostname elsewhere. Read from default only.
                suspectAfterWorkloads:
                  type: integer
                  minimum: 1
                  default: 3
                  description: A node that fails this many workloads is reported as suspect, where no probe can tell. Read from default only.
                crashes:
                  type: string
                  enum: [Enforce, Observe, Disabled]
                  default: Observe
                  description: What follows when pods start and then fail on one node only. Under Observe their program prefers other nodes. Enforce also evicts them and, in default, can quarantine the node.
                hungAfter:
                  type: string
                  maxLength: 32
                  default: 15m
                  description: How long a pod that shows no error may take to start or turn Ready, before it is compared with its siblings.
                  x-kubernetes-validations: *duration
                nodeHealth:
                  type: object
                  description: Probing nodes, and quarantining those that cannot run pods. Read from default only.
                  default: {}
                  properties:
                    mode:
                      type: string
                      enum: [Enforce, Observe, Disabled]
                      default: Enforce
                      description: Observe probes and reports, but steers no pod and marks no node. Disabled does not probe.
                    maxQuarantinedPercent:
                      type: integer
                      minimum: 0
                      maximum: 100
                      default: 20
                      description: The share of nodes that may be quarantined at once, apart from domains and an admin's own. One node is always allowed.
                    domainLabels:
                      type: array
                      maxItems: 16
                      items: {type: string, minLength: 1, maxLength: 317}
                      description: Node labels by which a whole zone or pool can be quarantined. If not set, topology.kubernetes.io/zone and the pool labels of EKS, GKE, AKS and Karpenter.
                    checks:
                      type: array
                      maxItems: 6
                      x-kubernetes-list-type: set
                      items: {type: string, enum: [dns, service, peer, disk, fork, gpu]}
                      description: What a check pod tests. If not set, all of them. An empty list runs no check pod.
                    checkImage:
                      type: string
                      maxLength: 255
                      description: The image of check pods, which needs python3 3.9 or newer. If empty, the operator's --check-image.
                    probeImage:
                      type: string
                      minLength: 1
                      maxLength: 255
                      description: The image that the built-in probe names. It must not exist. Set it where only listed registries are admitted.
                    probes:
                      type: array
                      maxItems: 8
                      description: Your own probes, which run on new nodes and where a pod has failed.
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [name]
                      items:
                        type: object
                        required: [name, template]
                        properties:
                          name: {type: string, maxLength: 40, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$', description: Shown in NodeHealth and in events.}
                          nodeSelector:
                            type: object
                            maxProperties: 32
                            additionalProperties: {type: string, maxLength: 63}
                            description: The labels of the nodes on which it runs; all nodes if empty.
                          resources:
                            x-kubernetes-preserve-unknown-fields: true
                            description: "Extended resources that it asks for, as [nvidia.com/gpu] or {nvidia.com/gpu: 2}. Its failure then keeps away only pods that ask for them."
                          template:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            description: A pod template whose containers must exit 0. It runs in Sidestep's namespace.
                          timeout:
                            type: string
                            maxLength: 32
                            default: 2m
                            description: How long each of its sandbox, its image pull and its program may take.
                            x-kubernetes-validations: *duration
                    probeNewNodes: {type: boolean, default: true, description: "Whether to check each node that joins, reboots or turns Ready."}
                    sweepEvery:
                      type: string
                      maxLength: 32
                      default: 1h
                      description: How often each node is checked though nothing has failed there. 0s is never.
                      x-kubernetes-validations: *duration
                    unprovenFor:
                      type: string
                      maxLength: 32
                      default: 5m
                      description: How long Sidestep's start-up taint stays on a node whose checks give no verdict.
                      x-kubernetes-validations: *duration
                    nodeCondition: {type: boolean, default: false, description: "Whether to set CannotStartPods, FailsChecks or CannotProvideDevices on a node that still fails after repairAfter. Needs the node-marks role."}
                    taint: {type: boolean, default: false, description: Whether to taint a node that probes show to be bad for every pod. Needs the node-marks role.}
                    repairAfter:
                      type: string
                      maxLength: 32
                      default: 10m
                      description: How long a node must have been quarantined before it gets the condition.
                      x-kubernetes-validations: *duration
                resourceClaims:
                  type: object
                  description: Repairing DRA claims. Read from default only.
                  default: {}
                  properties:
                    after:
                      type: string
                      maxLength: 32
                      default: 1m
                      description: How long Kubernetes gets to put a claim right by itself.
                      x-kubernetes-validations: *duration
                    releaseIdle: {type: boolean, default: false, description: Whether to deallocate claims that nobody has reserved.}
                quota:
                  type: object
                  description: Checking workloads whole against ResourceQuota. Read from default only.
                  properties:
                    kinds:
                      type: array
                      maxItems: 32
                      description: More workload kinds. Each also needs a webhook rule and the right to get it. Paths are field names joined by dots.
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [apiVersion, kind]
                      items:
                        type: object
                        required: [apiVersion, kind, resource, podSets]
                        properties:
                          apiVersion:
                            type: string
                            maxLength: 317
                            pattern: '^[a-z0-9-]+([.][a-z0-9-]+)+/[a-z0-9]+$'
                            description: The custom resource's group and version.
                          kind: {type: string, maxLength: 63, pattern: '^[A-Za-z][A-Za-z0-9]*$', description: Its kind.}
                          resource: {type: string, maxLength: 63, pattern: '^[a-z][a-z0-9-]*$', description: Its plural name in the API.}
                          podSets:
                            type: array
                            minItems: 1
                            maxItems: 16
                            description: Its pod templates, and how many pods are made from each.
                            items:
                              type: object
                              required: [template]
                              properties:
                                forEach:
                                  {type: string, maxLength: 256, pattern: '^[A-Za-z0-9_-]+([.][A-Za-z0-9_-]+)*$', description: The path of a list or map with one pod set in each item. The other paths then start at the item.}
                                template:
                                  {type: string, maxLength: 256, pattern: '^[A-Za-z0-9_-]+([.][A-Za-z0-9_-]+)*$', description: The path of the pod template.}
                                counts:
                                  type: array
                                  maxItems: 4
                                  items: {type: string, maxLength: 256, pattern: '^[A-Za-z0-9_-]+([.][A-Za-z0-9_-]+)*$'}
                                  description: The paths of numbers whose product is the number of pods. With none there is one pod.
                                defaultCount: {type: integer, minimum: 0, maximum: 1, default: 1, description: What a count is if the workload leaves it out.}
                          suspend:
                            {type: string, maxLength: 256, pattern: '^[A-Za-z0-9_-]+([.][A-Za-z0-9_-]+)*$', description: The path of a field that is true while it has no pods.}
                          finished:
                            type: object
                            description: How its status shows that it will create no more pods.
                            properties:
                              conditions: {type: array, maxItems: 16, items: {type: string}, description: "Types of conditions, any of which is True."}
                              field:
                                {type: string, maxLength: 256, pattern: '^[A-Za-z0-9_-]+([.][A-Za-z0-9_-]+)*$', description: The path of a field such as status.phase.}
                              values: {type: array, maxItems: 16, items: {type: string}, description: The values of that field that mean finished.}
                          podLabel:
                            type: string
                            maxLength: 317
                            pattern: '^([a-z0-9.-]+/)?[A-Za-z0-9_.-]+$'
                            description: A label that holds the workload's name on its pods. Needed unless the workload is their direct owner.
            status:
              type: object
              description: What Sidestep made of the spec.
              properties:
                lastGoodSpec:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  description: The newest spec without a mistake. It stays in force while Valid is False.
                conditions:
                  type: array
                  description: Valid, and on default also NodeMatchReady and NodeHealthReady.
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
