{{/* A node's variables, as YAML. It takes a list of the chart's context and a role. */}}
{{- define "quire.variables" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $values := $root.Values }}
{{- $any := $values.ipv6 | ternary "[::]" "0.0.0.0" }}
QUIRE_DATA: /data/node
TMPDIR: /data/
QUIRE_LOG_FORMAT: {{ $values.logFormat }}
QUIRE_FLIGHT_ADDR: "{{ $any }}:8815"
QUIRE_PG_ADDR: "{{ $any }}:8816"
QUIRE_HTTP_ADDR: "{{ $any }}:8817"
{{- with $values.objectStore.url }}
QUIRE_OBJECT_STORE: {{ quote . }}
{{- end }}
{{- if and $values.recover (has $role (list "single" "coordinator")) }}
QUIRE_RECOVER: "true"
{{- end }}
{{- if ne $role "single" }}
{{- $coordinators := list }}
{{- range until (int $values.coordinator.replicas) }}
{{- $coordinators = printf "%s-coordinator-%d.%s:8818" (include "quire.name" $root) . (include "quire.peers" $root) | append $coordinators }}
{{- end }}
QUIRE_ROLES: {{ $role }}
QUIRE_COORDINATORS: {{ join "," $coordinators | quote }}
QUIRE_PEER_ADDR: "{{ $any }}:8818"
{{- if hasKey (get $values $role) "storage" }}
QUIRE_ADVERTISE_ADDR: "$(POD_NAME).{{ include "quire.peers" $root }}:8818"
{{- else }}
QUIRE_ADVERTISE_ADDR: "{{ $values.ipv6 | ternary "[$(POD_IP)]" "$(POD_IP)" }}:8818"
{{- end }}
{{- end }}
{{- if $values.tls.secret }}
QUIRE_TLS_CERT: /tls/tls.crt
QUIRE_TLS_KEY: /tls/tls.key
QUIRE_TLS_CA: /tls/ca.crt
QUIRE_PEER_TLS_NAME: {{ $values.tls.peerName | default (printf "%s.%s.svc" (include "quire.name" $root) $root.Release.Namespace) | quote }}
{{- end }}
{{- with $values.tracing }}
{{- if .endpoint }}
OTEL_EXPORTER_OTLP_ENDPOINT: {{ quote .endpoint }}
OTEL_EXPORTER_OTLP_PROTOCOL: {{ .protocol }}
OTEL_SERVICE_NAME: quire-{{ $role }}
OTEL_TRACES_SAMPLER: parentbased_traceidratio
OTEL_TRACES_SAMPLER_ARG: {{ quote .sampleRatio }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The pod of one role. It takes the same list. */}}
{{- define "quire.pod" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $values := $root.Values }}
{{- $own := get $values $role }}
{{- $scheme := empty $values.tls.secret | ternary "HTTP" "HTTPS" -}}
metadata:
  labels:
    {{- include "quire.roleSelector" . | nindent 4 }}
spec:
  serviceAccountName: {{ include "quire.name" $root }}
  automountServiceAccountToken: false
  # Those variables could start with QUIRE_.
  enableServiceLinks: false
  terminationGracePeriodSeconds: 60
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  topologySpreadConstraints:
    {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    - topologyKey: {{ . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "quire.roleSelector" (list $root $role) | nindent 10 }}
    {{- end }}
  containers:
    - name: quire
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default $root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args: [serve]
      env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- if has $role (list "single" "coordinator") }}
        - {name: QUIRE_ROOT_PASSWORD, valueFrom: {secretKeyRef: {name: {{ include "quire.secret" $root | quote }}, key: root-password}}}
        {{- end }}
        {{- if ne $role "single" }}
        - {name: QUIRE_CLUSTER_SECRET, valueFrom: {secretKeyRef: {name: {{ include "quire.secret" $root | quote }}, key: cluster-secret}}}
        {{- end }}
        {{- range $name, $value := mergeOverwrite (include "quire.variables" . | fromYaml) $values.env $own.env }}
        - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
        {{- end }}
      {{- with $values.objectStore.credentialsSecret }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      ports:
        {{- if has $role (list "single" "reader") }}
        - {name: flight, containerPort: 8815}
        - {name: postgres, containerPort: 8816}
        {{- end }}
        - {name: http, containerPort: 8817}
        {{- if ne $role "single" }}
        - {name: peer, containerPort: 8818}
        {{- end }}
      # It answers during recovery and without a quorum, since a restart helps with neither.
      livenessProbe:
        httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
        periodSeconds: 2
        timeoutSeconds: 2
      {{- if eq $role "reader" }}
      # The Service stops sending new clients here meanwhile.
      lifecycle:
        preStop:
          sleep: {seconds: 5}
      {{- end }}
      resources: {{ toJson $own.resources }}
      securityContext:
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /data}
        {{- if $values.tls.secret }}
        - {name: tls, mountPath: /tls, readOnly: true}
        {{- end }}
  volumes:
    {{- if not (hasKey $own "storage") }}
    - {name: data, emptyDir: {}}
    {{- end }}
    {{- with $values.tls.secret }}
    - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
    {{- end }}
{{- end -}}
