apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: quotaledgers.sidestep.dev
spec:
  group: sidestep.dev
  scope: Namespaced
  names: {kind: QuotaLedger, plural: quotaledgers, singular: quotaledger, shortNames: [ql], categories: [sidestep]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Workloads, type: integer, jsonPath: .status.workloads}
        - {name: Oldest, type: string, jsonPath: ".status.reservations[0].name"}
        - {name: State, type: string, jsonPath: ".status.reservations[0].state"}
        - {name: Until, type: string, jsonPath: ".status.reservations[0].expiresAt", priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            What admitted workloads have reserved of the namespace's quotas and not yet used.
            Sidestep writes it; deleting it drops the reservations.
          x-kubernetes-validations:
            - {rule: self.metadata.name == 'quota', message: a namespace's QuotaLedger is named quota}
          properties:
            status:
              type: object
              description: The reservations. It is no subresource, so that one write stores it.
              properties:
                workloads: {type: integer, description: How many workloads have an entry.}
                reservations:
                  type: array
                  description: One entry for each admitted write. Of several for one workload, the largest holds.
                  maxItems: 500
                  items:
                    type: object
                    description: One admitted create or update.
                    required: [kind, name, uid, generation, state, admittedAt, expiresAt, demand]
                    properties:
                      kind: {type: string, description: "The workload's kind. Volcano's Job, and kinds that a policy describes, are written Kind.group."}
                      name: {type: string, description: The workload's name.}
                      uid: {type: string, description: The UID that it was admitted with.}
                      generation: {type: integer, description: The generation that it was admitted with.}
                      state:
                        type: string
                        enum: [Admitted, Confirmed, Started]
                        description: Admitted until the write is seen stored, Confirmed while pods are missing, then Started.
                      admittedAt: {type: string, format: date-time, description: When it was admitted.}
                      expiresAt: {type: string, format: date-time, description: When the entry goes if its state does not change.}
                      reserved:
                        type: object
                        description: By quota and key, the demand less what the workload's pods held when last counted.
                        additionalProperties: {type: object, additionalProperties: {type: string}}
                      demand:
                        type: array
                        description: Everything that the workload will be charged for.
                        items:
                          type: object
                          description: Pods or claims that are charged alike.
                          required: [role, count, each]
                          properties:
                            role: {type: string, description: "What they are, such as pod, driver or executor."}
                            count: {type: integer, minimum: 0, description: How many there are.}
                            each:
                              type: object
                              description: What one is charged, by quota key.
                              additionalProperties: {type: string}
                            pod:
                              type: object
                              description: What quota scopes ask of a pod. Claims have none.
                              properties:
                                terminating: {type: boolean, description: It has activeDeadlineSeconds.}
                                bestEffort: {type: boolean, description: Its QoS class is BestEffort.}
                                priorityClass: {type: string, description: The name of its PriorityClass.}
                                crossNamespaceAffinity: {type: boolean, description: A pod affinity term of it names namespaces.}
                      owns:
                        type: object
                        description: How the workload's own objects are found.
                        properties:
                          labels:
                            type: object
                            description: Labels that all its pods have.
                            additionalProperties: {type: string}
                          volumePrefixes:
                            type: array
                            description: The names of a StatefulSet's volume claims, less the ordinal.
                            items: {type: string}
                          ordinals:
                            type: array
                            description: A StatefulSet's first ordinal, and the one after its last.
                            items: {type: integer}
                          keepsPods:
                            type: boolean
                            description: No rollout will replace its pods, so each counts as one of the demand whatever its size.
