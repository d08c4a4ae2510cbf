# Required: the image that you built from the Dockerfile, and the Service of your vLLM pods.
image:
  repository: ""
  tag: ""  # the chart's appVersion by default
  digest: ""  # sha256:..., which wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""
commonLabels: {}  # on every object and pod, and in no selector

vllm:
  service: ""  # `name`, or `namespace/name`; not needed with picker.enabled
  moreServices: []  # for several pools behind one router
  prefillServices: []  # pools that only prefill; see docs/transfers.md
  podRoles: false  # or take each pod's role from its llm-d.ai/role label
  namespace: ""  # for bare names; the release's by default
  port: ""  # the slice's port name or number; needed if there are several and none is `http`
  apiKeySecret: {name: "", key: api-key}  # the replicas' --api-key
  tls:  # for replicas that serve HTTPS under your own authority
    existingSecret: ""  # with that authority's ca.crt
    serverName: ""  # the name in their certificates, since they are reached by IP
    clientCertificate: false  # also show them the Secret's tls.crt and tls.key

# Makes the routers the endpoint picker of an InferencePool; see docs/gateway.md.
# With tenants or vllm.apiKeySecret, it needs either verifyGateway or networkPolicy.
picker:
  enabled: false
  podLabels: {}  # the labels of your vLLM pods, in the release's namespace
  targetPorts: [8000]
  failureMode: FailClose  # FailOpen goes round the routers while they are away; not with tenants
  existingPool: ""  # an InferencePool of your own, in place of the three values above
  tls: true
  tlsSecret: ""  # a kubernetes.io/tls Secret; the certificate is self-signed without one
  verifyGateway: false  # admits only gateways with a certificate from that Secret's ca.crt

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
serviceAccount:
  create: true
  name: ""  # the release's full name by default
  annotations: {}
rbac:
  create: true
# These two apply to every pod of the chart. On OpenShift, set runAsUser and runAsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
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
usageLog:
  # With tenants, each router writes a line for each request to standard output; see docs/usage.md.
  # For a file instead, set config.usage_log to a path in one of extraVolumeMounts.
  enabled: true
adminToken:
  # Opens the status page. Generated and kept across upgrades, unless you name a Secret.
  existingSecret: ""
  key: admin-token
saltSecret:
  # Generated and kept across upgrades. GitOps tools cannot read it back, so give them your own.
  existingSecret: ""
  key: salt-secret
  previousKey: ""  # during a rotation: the key, in the same Secret, of the secret before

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

tls:
  existingSecret: ""  # a kubernetes.io/tls Secret; the API then serves HTTPS, and follows renewals
service:
  type: ClusterIP
  port: 80
  annotations: {}
  loadBalancerSourceRanges: []
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  # No limit, since an answer may stream for an hour. Set it to null for GKE, which rejects it.
  timeouts: {request: 0s}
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

networkPolicy:
  enabled: false
  # The pods that only the routers may reach, prefillers included. picker.podLabels by default.
  vllmPodLabels: {}
  gatewayFrom: []  # required with the picker: the gateway's pods, which reach it and vLLM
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
