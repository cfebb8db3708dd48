# `single` is one node with every role. `cluster` runs each role apart, and needs objectStore.url.
shape: single

image:
  repository: quire
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

objectStore:
  # s3://bucket/prefix or gs://bucket/prefix. Without it, a single node keeps its objects on its volume.
  url: ""
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID.
  credentialsSecret: ""

# A Secret with the keys root-password and cluster-secret. Without it, the first install makes one, which then stays.
existingSecret: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt. It turns TLS on for every port.
  secret: ""
  # The name by which nodes know each other's certificate. The client Service's, if empty.
  peerName: ""

# Lets new coordinators take over a store that holds a cluster. Turn it off again afterwards.
recover: false
logFormat: json
# Whether pods have IPv6 addresses first.
ipv6: false

tracing:
  # An OTLP collector. Without it, no traces are made.
  endpoint: ""
  protocol: http/protobuf
  sampleRatio: 0.01

# Variables for every node, such as QUIRE_LEASE or AWS_REGION. A role's own `env` wins.
env: {}

serviceAccount:
  annotations: {}

service:
  type: ClusterIP
  annotations: {}

networkPolicy:
  # Only the release's own pods reach the peer port.
  enabled: true
  # Who may reach the other ports, as a policy's `from`. Anyone, if empty.
  clients: []

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  rules: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  labels: {}

# A node takes half of its memory limit as its budget, unless its `env` has QUIRE_MEMORY_LIMIT.
single:
  storage: {size: 100Gi, className: ""}
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  env: {}
  nodeSelector: {}
  tolerations: []

coordinator:
  replicas: 3
  storage: {size: 5Gi, className: ""}
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 1Gi}
  env: {QUIRE_CACHE_SIZE: "0"}
  nodeSelector: {}
  tolerations: []

writer:
  replicas: 2
  storage: {size: 10Gi, className: ""}
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {memory: 2Gi}
  env: {QUIRE_CACHE_SIZE: "0"}
  nodeSelector: {}
  tolerations: []

reader:
  replicas: 2
  autoscaling: {enabled: false, maxReplicas: 10, cpuPercent: 70}
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi}
  env: {}
  nodeSelector: {}
  tolerations: []

indexer:
  replicas: 1
  autoscaling: {enabled: false, maxReplicas: 4, cpuPercent: 70}
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  env: {}
  nodeSelector: {}
  tolerations: []
