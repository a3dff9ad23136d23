apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: resourceclaimreports.sidestep.dev
spec:
  group: sidestep.dev
  scope: Namespaced
  names:
    kind: ResourceClaimReport
    plural: resourceclaimreports
    singular: resourceclaimreport
    shortNames: [rcr]
    categories: [sidestep]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Claims, type: integer, jsonPath: .status.claims}
        - {name: Findings, type: integer, jsonPath: .status.total}
        - {name: Reasons, type: string, jsonPath: .status.reasons}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: What is wrong with a namespace's DRA ResourceClaims. Sidestep keeps one, named claims, while there are findings.
          properties:
            status:
              type: object
              description: The findings that have lasted for the policy's resourceClaims.after.
              properties:
                claims: {type: integer, description: How many claims have a finding.}
                total: {type: integer, description: "How many findings there are, listed or not."}
                reasons: {type: string, description: "The reasons that occur, for kubectl get."}
                findings:
                  type: array
                  description: One for each claim and reason; the first 500, by claim name.
                  maxItems: 500
                  items:
                    type: object
                    description: One thing that is wrong with one claim.
                    required: [claim, reason, message]
                    properties:
                      claim: {type: string, description: The ResourceClaim's name.}
                      reason:
                        type: string
                        description: >-
                          StaleReservation, MissingReservation, PinnedToBadNode, Idle, StuckDeleting,
                          HeldByTerminatingPod, ForeignConsumer, FullyReserved, UnavailableOnNode, WrongOwner or
                          NamedByFinishedPod.
                      message: {type: string, description: "What was seen, and what to do or why it is not repaired."}
