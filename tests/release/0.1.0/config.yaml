# Every setting, each away from its default. Any existing file will do for a key or a certificate.
replicas:
  - gpu1:8000
  - {url: "https://gpu2:8443/v1", weight: 2, cache_tokens: 100000}
dns: [vllm.example.com:8000]
kubernetes:
  services: [vllm]
  namespace: serving
  port: http
  scheme: https
  api_url: https://kubernetes.example.com
  service_account_dir: account
upstream_api_key: upstream-key
host: "::1"
port: 8001
admin_port: 9001
policy: prefix-hash
decision_headers: true
log_level: warning
log_format: json
otlp_endpoint: http://collector.example.com:4318
record_trace: recorded.jsonl
tokenizer: example/tokenizer
chat_template: keys.txt
models:
  other: {tokenizer: example/other, chat_template: keys.txt, chat_template_kwargs: {enable_thinking: false}}
salt_secret: 0123456789abcdef0123456789abcdef
tenants:
  - name: acme
    api_keys:
      - bare-key
      - {key: named-key, user: ann}
      - {sha256: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08}
      - {file: keys.txt}
      - {env: ACME_KEY}
    models: [other]
    scope: group
    group: friends
    epoch: 2
    allow: [kv_transfer_params, data_parallel_rank, priority, kv_cache_report_mode, mm_payload]
    weight: 3
    priority: high
    max_in_flight: 10
tenants_file: tenants.yaml
ingress: {addresses: [192.0.2.0/28], tenant_header: X-Tenant}
canary: {trust_routes: [/v1/messages]}
redis: rediss://redis.example.com:6379/1
redis_password: redis-password
redis_tls: {ca_file: keys.txt, cert_file: keys.txt, key_file: keys.txt}
pool: blue
routing:
  miss_cost: 3.5
  in_flight_cost: 0.3
  stall_cost: 0.7
  churn_cost: 0.9
  hash_window_tokens: 768
  hash_load_factor: 1.75
  window_tokens: 65536
  slow_start_s: 10
queue: {max_requests: 77, max_wait_s: 11, late_after_s: 3, backlog_s: 0.7}
health:
  interval_s: 2
  timeout_s: 4
  eject_after_failures: 7
  first_ejection_s: 9
  longest_ejection_s: 99
  stalled_after_s: 45
retries: {attempts: 2, budget_ratio: 0.1, budget_reserve: 50}
timeouts: {connect_s: 1, first_byte_s: 600, silence_s: 100, upload_s: 30, startup_s: 5}
limits: {body_bytes: 1000000, buffered_bytes: 9000000, header_bytes: 8192}
shutdown: {delay_s: 1, deadline_s: 60}
