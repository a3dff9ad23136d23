{{/* A cluster runs one Sidestep, so names do not depend on the release. */}}
{{- define "sidestep.labels" -}}
app.kubernetes.io/name: sidestep
{{- end }}

{{- define "sidestep.metadata" -}}
name: sidestep
namespace: {{ .Release.Namespace }}
labels:
  {{ include "sidestep.labels" . }}
{{- end }}

{{- define "sidestep.subjects" -}}
subjects: [{kind: ServiceAccount, name: sidestep, namespace: {{ .Release.Namespace }}}]
{{- end }}

{{- define "sidestep.webhookMetadata" -}}
name: sidestep
labels:
  {{ include "sidestep.labels" . }}
annotations:
  # Without this, AKS rewrites the namespace selector.
  admissions.enforcer/disabled: "true"
{{- if .Values.certManager.enabled }}
  cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/sidestep
{{- end }}
{{- end }}

{{- define "sidestep.webhookCommon" -}}
admissionReviewVersions: [v1]
failurePolicy: Ignore
timeoutSeconds: 2
namespaceSelector:
  matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: {{ concat (list "kube-system" .Release.Namespace) .Values.webhooks.excludeNamespaces | toJson }}
{{- end }}
