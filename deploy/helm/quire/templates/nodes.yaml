{{- $isCluster := eq .Values.shape "cluster" }}
{{- if and (or $isCluster .Values.recover) (not .Values.objectStore.url) }}
{{- fail "shape=cluster and recover=true need objectStore.url" }}
{{- end }}
{{- range $role := $isCluster | ternary (list "coordinator" "writer" "reader" "indexer") (list "single") }}
{{- $own := get $.Values $role }}
{{- $node := list $ $role }}
{{- $isScaled := dig "autoscaling" "enabled" false $own }}
---
apiVersion: apps/v1
kind: {{ hasKey $own "storage" | ternary "StatefulSet" "Deployment" }}
metadata:
  {{- include "quire.roleMetadata" $node | nindent 2 }}
spec:
  {{- if not $isScaled }}
  replicas: {{ $own.replicas | default 1 }}
  {{- end }}
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "quire.roleSelector" $node | nindent 6 }}
  template:
    {{- include "quire.pod" $node | nindent 4 }}
  {{- with $own.storage }}
  serviceName: {{ include "quire.name" $ }}-peers
  # No coordinator is ready until all of them have started.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .size }}}
  {{- end }}
{{- if $isCluster }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "quire.roleMetadata" $node | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "quire.roleSelector" $node | nindent 6 }}
{{- end }}
{{- if $isScaled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "quire.roleMetadata" $node | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "quire.name" $ }}-{{ $role }}}
  minReplicas: {{ $own.replicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $own.autoscaling.cpuPercent }}}
{{- end }}
{{- end }}
