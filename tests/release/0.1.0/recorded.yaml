flags:
  serve: [--replica, --dns, --service, --host, --port, --admin-port, --redis, --tokenizer, --chat-template, --policy,
    --decision-headers, --no-decision-headers, --record-trace, --log-level, --log-format, --config]
  check-config: [file, --config, --show, --no-show]
  demo: [--keep, --no-keep, --seconds]
  audit: [url, --key-a, WARMROUTE_AUDIT_KEY_A, --key-b, WARMROUTE_AUDIT_KEY_B, --key-a2, WARMROUTE_AUDIT_KEY_A2,
    --by-salt, --no-by-salt, --replica, --replica-key, WARMROUTE_UPSTREAM_API_KEY, --route, --model, --trials, --words,
    --fleet-size, --timing-only, --no-timing-only, --json]
  simulate: [--trace, --workload, --replicas, --policy, --scope, --rate, --requests, --seed, --prompt-tokens, --output-tokens,
    --working-set, --fit, --cache-tokens, --prefill-rate, --step-ms, --batch-tokens, --routers, --hint-delay-ms,
    --hints, --no-hints, --slo-first-token-s, --slo-token-ms, --slo-share, --capacity, --no-capacity, --replicas-needed,
    --no-replicas-needed, --sweep, --config, --json]
  explain: [first, second, --tokenizer, --chat-template, --route, --block-size, --json]
  bench run: [url, --case, --workload, --trace, --own-requests, --requests, --rate, --seed, --prompt-tokens, --output-tokens,
    --working-set, --fleet-cache-tokens, --warm-up, --model, --api-key, WARMROUTE_BENCH_KEYS, --salt, --no-salt,
    --replica, --admin-url, --chat-template, --label, --timeout, --out]
  bench compare: [files, --html, --min-gain]
settings: {replicas.0.url: 'http://gpu1:8000', replicas.0.weight: 1.0, replicas.1.url: 'https://gpu2:8443', replicas.1.weight: 2.0,
  replicas.1.cache_tokens: 100000, dns.0: 'http://vllm.example.com:8000', kubernetes.services.0: vllm, kubernetes.namespace: serving,
  kubernetes.port: http, kubernetes.scheme: https, kubernetes.api_url: 'https://kubernetes.example.com', kubernetes.service_account_dir: account,
  upstream_api_key: '**********', host: '::1', port: 8001, admin_port: 9001, policy: prefix-hash, decision_headers: true,
  log_level: warning, log_format: json, otlp_endpoint: 'http://collector.example.com:4318', record_trace: recorded.jsonl,
  tokenizer: example/tokenizer, chat_template: keys.txt, models.other.tokenizer: example/other, models.other.chat_template: keys.txt,
  models.other.chat_template_kwargs.enable_thinking: false, salt_secret: '**********', tenants.0.name: acme, tenants.0.api_keys.0.key: '**********',
  tenants.0.api_keys.1.key: '**********', tenants.0.api_keys.1.user: ann, tenants.0.api_keys.2.sha256: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08,
  tenants.0.api_keys.3.file: keys.txt, tenants.0.api_keys.4.env: ACME_KEY, tenants.0.models.0: other, tenants.0.scope: group,
  tenants.0.group: friends, tenants.0.epoch: 2, tenants.0.allow.0: kv_transfer_params, tenants.0.allow.1: data_parallel_rank,
  tenants.0.allow.2: priority, tenants.0.allow.3: kv_cache_report_mode, tenants.0.weight: 3.0,
  tenants.0.priority: high, tenants.0.max_in_flight: 10, tenants_file: tenants.yaml, ingress.addresses.0: 192.0.2.0/28,
  ingress.tenant_header: X-Tenant, canary.trust_routes.0: /v1/messages, redis: '**********', redis_password: '**********',
  redis_tls.ca_file: keys.txt, redis_tls.cert_file: keys.txt, redis_tls.key_file: keys.txt, pool: blue, routing.miss_cost: 3.5,
  routing.in_flight_cost: 0.3, routing.stall_cost: 0.7, routing.hash_window_tokens: 768,
  routing.hash_load_factor: 1.75, routing.window_tokens: 65536, queue.max_requests: 77,
  queue.max_wait_s: 11.0, queue.late_after_s: 3.0, queue.backlog_s: 0.7, health.interval_s: 2.0, health.timeout_s: 4.0,
  health.eject_after_failures: 7, health.first_ejection_s: 9.0, health.longest_ejection_s: 99.0, health.stalled_after_s: 45.0,
  retries.attempts: 2, retries.budget_ratio: 0.1, retries.budget_reserve: 50, timeouts.connect_s: 1.0, timeouts.first_byte_s: 600.0,
  timeouts.silence_s: 100.0, timeouts.upload_s: 30.0, timeouts.startup_s: 5.0, limits.body_bytes: 1000000, limits.buffered_bytes: 9000000,
  limits.header_bytes: 8192, shutdown.delay_s: 1.0, shutdown.deadline_s: 60.0}
metrics:
  warmroute_requests: [counter, route, replica, status, reason]
  warmroute_errors: [counter, code]
  warmroute_retries: [counter, cause]
  warmroute_fingerprint_fallbacks: [counter, model, cause]
  warmroute_tenant_requests: [counter, tenant, status]
  warmroute_prompt_tokens: [counter, model, tenant]
  warmroute_output_tokens: [counter, model, tenant]
  warmroute_predicted_cached_tokens: [counter, model, tenant]
  warmroute_checked_tokens: [counter, model, tenant, kind]
  warmroute_checked_requests: [counter, model, tenant, kind]
  warmroute_hints: [counter, kind]
  warmroute_first_token_seconds: [histogram, model, tenant]
  warmroute_routing_seconds: [histogram]
  warmroute_queue_wait_seconds: [histogram]
  warmroute_hint_lag_seconds: [histogram]
  warmroute_replica_up: [gauge, replica]
  warmroute_replica_requests: [gauge, replica]
  warmroute_replica_prefill_tokens: [gauge, replica]
  warmroute_replica_tokens: [gauge, replica]
  warmroute_replica_cache_tokens: [gauge, replica]
  warmroute_replica_cache_held_tokens: [gauge, replica]
  warmroute_replicas_up: [gauge]
  warmroute_queue_requests: [gauge]
  warmroute_queue_tokens: [gauge]
  warmroute_queued_work_seconds: [gauge]
  warmroute_tokenizer_loaded: [gauge, model]
  warmroute_route_closed: [gauge, replica, route]
  warmroute_requests_in_flight: [gauge]
  warmroute_buffered_bytes: [gauge]
  warmroute_prediction_drift: [gauge, model]
  warmroute_discovery_up: [gauge, service]
  warmroute_tenants_stale: [gauge]
  warmroute_redis_up: [gauge]
  warmroute_redis_peers: [gauge]
  warmroute_redis_differing_peers: [gauge]
  warmroute_redis_outbox_bytes: [gauge]
  warmroute_process_virtual_memory_bytes: [gauge]
  warmroute_process_resident_memory_bytes: [gauge]
  warmroute_process_start_time_seconds: [gauge]
  warmroute_process_cpu_seconds: [counter]
  warmroute_process_open_fds: [gauge]
  warmroute_process_max_fds: [gauge]
routes:
  api: [POST /v1/chat/completions, POST /v1/chat/completions/batch, POST /v1/completions, POST /v1/messages, POST
      /v1/responses, POST /v1/embeddings, POST /score, POST /v1/score, POST /rerank, POST /v1/rerank, POST /v2/rerank,
    POST /v1/messages/count_tokens, POST /tokenize, POST /detokenize, GET /v1/models, GET /v1/responses/resp_1,
    POST /v1/responses/resp_1/cancel]
  admin: [/, /healthz, /readyz, /metrics, /fleet]
helm:
  image: {repository: '', tag: '', pullPolicy: IfNotPresent}
  imagePullSecrets: []
  vllm:
    service: ''
    moreServices: []
    port: ''
    apiKeySecret: {name: '', key: api-key}
  replicaCount: 2
  resources:
    requests: {cpu: '1', memory: 1Gi}
    limits: {memory: 2Gi}
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, targetCPUUtilizationPercentage: 60}
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}
  shutdown: {delaySeconds: 5, deadlineSeconds: 120}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ''
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  config: {}
  tenants:
    existingSecret: ''
    list: []
  saltSecret: {existingSecret: '', key: salt-secret}
  tokenizer:
    huggingFaceTokenSecret: {name: '', key: token}
    volume: {}
    subPath: ''
  redis:
    bundled: true
    image: docker.io/library/redis:7.4-alpine
    maxMemory: 384mb
    resources:
      requests: {cpu: 100m, memory: 128Mi}
      limits: {memory: 512Mi}
    externalUrl: ''
    existingSecret: ''
    key: redis-password
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  ingress:
    enabled: false
    className: ''
    host: ''
    tlsSecret: ''
    annotations: {nginx.ingress.kubernetes.io/proxy-buffering: 'off', nginx.ingress.kubernetes.io/proxy-request-buffering: 'off',
      nginx.ingress.kubernetes.io/proxy-read-timeout: '3600', nginx.ingress.kubernetes.io/proxy-send-timeout: '3600',
      nginx.ingress.kubernetes.io/proxy-body-size: 64m}
  httpRoute:
    enabled: false
    parentRefs: []
    hostnames: []
  networkPolicy:
    enabled: false
    vllmPodLabels: {}
    adminFrom: []
    vllmAlsoFrom: []
  monitoring:
    serviceMonitor:
      enabled: false
      interval: 15s
      labels: {}
    alerts:
      enabled: false
      labels: {}
    dashboard:
      enabled: false
      labels: {grafana_dashboard: '1'}
salt: b5b0b928bdc628d9b24af41a71508a5f123dbb86cce0c023c4c292832d96221c
response: {id: resp_bb715329d7ebb1a2e6fbb49ca43f91c84cd424bfb932314b86649b30b4, holder: '127.0.0.1:23550'}
usage:
- {tenant: '', requests: 1, estimated_requests: 0, prompt_tokens: 0, cached_tokens: 0, output_tokens: 0, audio_seconds: 0}
- {tenant: acme, requests: 2, estimated_requests: 0, prompt_tokens: 416, cached_tokens: 192, output_tokens: 10,
  audio_seconds: 0}
- {tenant: bolt, requests: 1, estimated_requests: 0, prompt_tokens: 208, cached_tokens: 0, output_tokens: 1, audio_seconds: 0}
