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
    sideEffects: None
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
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
{{- end }}
