{{- if .Values.rbac.labelNodes }}
{{ include "sidestep.nodeRole" (dict "Release" .Release "name" "sidestep-node-label" "resources" (list "nodes")) }}
{{- end }}
