{{/* Short enough for a role's name, and for the hash that a StatefulSet adds to that. */}}
{{- define "quire.name" -}}
{{- contains "quire" .Release.Name | ternary .Release.Name (print .Release.Name "-quire") | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{- define "quire.selector" -}}
app.kubernetes.io/name: quire
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "quire.labels" -}}
{{ include "quire.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* These two take a list of the chart's context and a role. */}}
{{- define "quire.roleSelector" -}}
{{ include "quire.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "quire.roleMetadata" -}}
name: {{ include "quire.name" (first .) }}-{{ last . }}
labels:
  {{- include "quire.labels" (first .) | nindent 2 }}
  app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "quire.secret" -}}
{{- .Values.existingSecret | default (include "quire.name" .) -}}
{{- end -}}

{{- define "quire.peers" -}}
{{ include "quire.name" . }}-peers.{{ .Release.Namespace }}.svc
{{- end -}}
