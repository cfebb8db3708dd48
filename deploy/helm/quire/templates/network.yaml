apiVersion: v1
kind: Service
metadata:
  name: {{ include "quire.name" . }}
  labels:
    {{- include "quire.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "quire.roleSelector" (list . (eq .Values.shape "cluster" | ternary "reader" "single")) | nindent 4 }}
  ports:
    - {name: flight, port: 8815, targetPort: flight}
    - {name: postgres, port: 8816, targetPort: postgres}
    - {name: http, port: 8817, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "quire.name" . }}-peers
  labels:
    {{- include "quire.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # Coordinators must find each other in order to become ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "quire.selector" . | nindent 4 }}
  ports:
    - {name: peer, port: 8818}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "quire.name" . }}
  labels:
    {{- include "quire.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "quire.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8818}]
      from:
        - podSelector:
            matchLabels:
              {{- include "quire.selector" . | nindent 14 }}
    - ports: [{port: 8815}, {port: 8816}, {port: 8817}]
      from: {{ toJson .Values.networkPolicy.clients }}
{{- end }}
