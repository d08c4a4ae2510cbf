# Required: the image that you built from the Dockerfile, and the Service of your vLLM pods.
image:
  repository: ""
  tag: ""  # the chart's appVersion by default
  pullPolicy: IfNotPresent
imagePullSecrets: []

vllm:
  service: ""
  moreServices: []  # for several pools behind one router; all in the release's namespace
  port: ""  # the slice's port name or number; needed if there are several and none is `http`
  apiKeySecret: {name: "", key: api-key}  # the replicas' --api-key

replicaCount: 2
# A router is one process on one core. A CPU limit would throttle it in bursts, so there is none.
resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 2Gi}
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCPUUtilizationPercentage: 60
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
shutdown:
  delaySeconds: 5  # still accepting, while the cluster stops sending
  deadlineSeconds: 120  # for streams to finish
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Any setting of docs/configuration.md, such as `policy` or `routing`. It lands in a ConfigMap,
# so it is no place for a secret.
config: {}

tenants:
  # A Secret with a `tenants.yaml` that holds the `tenants:` list. Edits need no restart.
  existingSecret: ""
  # Or the list itself, from which the chart makes that Secret.
  list: []
saltSecret:
  # Generated and kept across upgrades. GitOps tools cannot read it back, so give them your own.
  existingSecret: ""
  key: salt-secret

tokenizer:
  huggingFaceTokenSecret: {name: "", key: token}
  # With no internet: any volume that holds the tokenizer's files, and their folder in it.
  volume: {}
  subPath: ""

redis:
  bundled: true
  image: docker.io/library/redis:7.4-alpine
  maxMemory: 384mb
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  externalUrl: ""  # used when `bundled` is false; leave its password out
  # The password. For the bundled Redis it is generated unless you name a Secret.
  existingSecret: ""
  key: redis-password

service:
  type: ClusterIP
  port: 80
  annotations: {}
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # What streaming needs from ingress-nginx. Other controllers have their own names for these.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 64m
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []

networkPolicy:
  enabled: false
  vllmPodLabels: {}  # required when enabled: the pods that only the routers may reach
  # NetworkPolicy peers, such as Prometheus, that may reach the admin port. Empty admits nobody.
  adminFrom: []
  # Peers that may also reach vLLM. Its metrics share the API's port, so they go round the salt.
  vllmAlsoFrom: []

monitoring:
  serviceMonitor: {enabled: false, interval: 15s, labels: {}}
  alerts: {enabled: false, labels: {}}
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
