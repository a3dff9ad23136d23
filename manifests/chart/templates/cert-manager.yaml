{{- if and .Values.webhooks.enabled .Values.certManager.enabled }}
{{- if not .Values.certManager.issuerRef }}
# A CA of its own keeps caBundle the same while the serving certificate is renewed.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: sidestep-bootstrap, namespace: {{ .Release.Namespace }}}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: sidestep-ca, namespace: {{ .Release.Namespace }}}
spec:
  isCA: true
  commonName: sidestep-ca
  secretName: sidestep-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: sidestep-bootstrap}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: sidestep-ca, namespace: {{ .Release.Namespace }}}
spec:
  ca: {secretName: sidestep-ca}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "sidestep.metadata" . | nindent 2 }}
spec:
  secretName: sidestep-webhook
  dnsNames: [sidestep.{{ .Release.Namespace }}.svc]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {{ .Values.certManager.issuerRef | default (dict "kind" "Issuer" "name" "sidestep-ca") | toJson }}
{{- end }}
