{{- if .Values.rbac.markNodes }}
{{ include "sidestep.nodeRole" (dict "Release" .Release "name" "sidestep-node-marks" "resources" (list "nodes" "nodes/status")) }}
{{- end }}
