{{- if .Values.webhooks.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "sidestep.webhookMetadata" . | nindent 2 }}
webhooks:
  - name: steer.sidestep.dev
    clientConfig:
      service: {name: sidestep, namespace: {{ .Release.Namespace }}, path: /steer}
    {{- include "sidestep.webhookCommon" . | nindent 4 }}
    timeoutSeconds: 2
    sideEffects: None
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  - name: retry.sidestep.dev
    clientConfig:
      service: {name: sidestep, namespace: {{ .Release.Namespace }}, path: /retry}
    {{- include "sidestep.webhookCommon" . | nindent 4 }}
    timeoutSeconds: 5
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status], operations: [UPDATE]}
      # Only for the dry runs that check this webhook.
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
      - {apiGroups: [sidestep.dev], apiVersions: [v1alpha1], resources: [retryledgers], operations: [CREATE]}
    matchConditions:
      - name: fails-a-job-pod
        expression: >-
          has(request.subResource) && request.subResource == 'status'
          ? object.status.phase == 'Failed' && !(oldObject.status.phase in ['Failed', 'Succeeded'])
          && has(object.metadata.finalizers) && 'batch.kubernetes.io/job-tracking' in object.metadata.finalizers
          && !has(object.metadata.deletionTimestamp) && request.userInfo.username.startsWith('system:node:')
          : request.dryRun && has(object.metadata.annotations) && 'sidestep.dev/retry-probe' in object.metadata.annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "sidestep.webhookMetadata" . | nindent 2 }}
webhooks:
  - name: quota.sidestep.dev
    clientConfig:
      service: {name: sidestep, namespace: {{ .Release.Namespace }}, path: /quota}
    {{- include "sidestep.webhookCommon" . | nindent 4 }}
    timeoutSeconds: 2
    sideEffects: NoneOnDryRun
    rules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, statefulsets, replicasets, deployments/scale, statefulsets/scale, replicasets/scale]
        operations: [CREATE, UPDATE]
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE]}
      - apiGroups: [sparkoperator.k8s.io]
        apiVersions: [v1beta2]
        resources: [sparkapplications, scheduledsparkapplications]
        operations: [CREATE, UPDATE]
      - {apiGroups: [jobset.x-k8s.io], apiVersions: [v1alpha2], resources: [jobsets], operations: [CREATE, UPDATE]}
      - {apiGroups: [leaderworkerset.x-k8s.io], apiVersions: [v1], resources: [leaderworkersets, leaderworkersets/scale], operations: [CREATE, UPDATE]}
      - {apiGroups: [kubeflow.org], apiVersions: [v1], resources: [pytorchjobs, tfjobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [kubeflow.org], apiVersions: [v2beta1], resources: [mpijobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [trainer.kubeflow.org], apiVersions: [v1alpha1], resources: [trainjobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [ray.io], apiVersions: [v1], resources: [rayclusters, rayjobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch.volcano.sh], apiVersions: [v1alpha1], resources: [jobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [argoproj.io], apiVersions: [v1alpha1], resources: [rollouts, rollouts/scale], operations: [CREATE, UPDATE]}
      {{- range .Values.webhooks.quotaKinds }}
      - apiGroups: [{{ dir .apiVersion | quote }}]
        apiVersions: [{{ base .apiVersion | quote }}]
        resources: [{{ .resource | quote }}]
        operations: [CREATE, UPDATE]
      {{- end }}
{{- end }}
