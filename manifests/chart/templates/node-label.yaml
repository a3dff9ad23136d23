{{- if .Values.rbac.labelNodes }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sidestep-node-label
  labels:
    {{ include "sidestep.labels" . }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sidestep-node-label
  labels:
    {{ include "sidestep.labels" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sidestep-node-label}
{{ include "sidestep.subjects" . }}
{{- end }}
