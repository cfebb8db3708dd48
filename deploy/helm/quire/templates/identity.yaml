apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "quire.name" . }}
  labels:
    {{- include "quire.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- if not .Values.existingSecret }}
{{- $known := lookup "v1" "Secret" .Release.Namespace (include "quire.secret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "quire.secret" . }}
  labels:
    {{- include "quire.labels" . | nindent 4 }}
  annotations:
    # The volumes outlive the release, and need it.
    helm.sh/resource-policy: keep
data:
  {{- range list "root-password" "cluster-secret" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 32 | b64enc) $known | quote }}
  {{- end }}
{{- end }}
