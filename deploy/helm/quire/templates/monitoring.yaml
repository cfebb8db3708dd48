{{- define "quire.monitoringMetadata" -}}
name: {{ include "quire.name" . }}
labels:
  {{- merge (dict) .Values.monitoring.labels (include "quire.labels" . | fromYaml) | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "quire.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "quire.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      {{- with .Values.tls.secret }}
      scheme: https
      tlsConfig:
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
        serverName: {{ (include "quire.variables" (list $ "single") | fromYaml).QUIRE_PEER_TLS_NAME | quote }}
      {{- end }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "quire.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "quire.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  quire.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
