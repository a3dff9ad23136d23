{{- if .Values.monitoring.prometheusOperator }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "sidestep.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{ include "sidestep.labels" . }}
  endpoints:
    - {port: status, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "sidestep.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: sidestep-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{ include "sidestep.labels" . }}
    grafana_dashboard: "1"
data:
  sidestep.json: {{ .Files.Get "files/dashboard.json" | fromJson | toJson | quote }}
{{- end }}
