# Each alert stays quiet while all is well, and fires after its fault.
rule_files: [../../helm/warmroute/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'warmroute_replicas_up{job="r",pod="a"}'
        values: 3x5 0x20
      - series: 'warmroute_replicas_up{job="r",pod="b"}'
        values: 3x15 0x10
    alert_rule_test:
      - {alertname: WarmrouteNoReplicas, eval_time: 14m, exp_alerts: []}
      - alertname: WarmrouteNoReplicas
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: r, severity: critical}
            exp_annotations:
              summary: No router has a replica to send to. Each one's /fleet page says why.
  - interval: 1m
    input_series:
      - series: 'warmroute_prompt_tokens_total{job="r"}'
        values: 0+100000x460
      - series: 'warmroute_predicted_cached_tokens_total{job="r"}'
        values: 0+70000x400 28010000+10000x59
    alert_rule_test:
      - {alertname: WarmrouteReuseCollapsed, eval_time: 399m, exp_alerts: []}
      - alertname: WarmrouteReuseCollapsed
        eval_time: 430m
        exp_alerts:
          - exp_labels: {job: r, severity: warning}
            exp_annotations:
              summary: Token reuse is under half its usual level. Compare two requests with `warmroute explain`.
  - interval: 1m
    input_series:
      - series: 'warmroute_requests_total{job="r",reason="warm"}'
        values: 0+100x80
      - series: 'warmroute_requests_total{job="r",reason="overload"}'
        values: 0+10x40 500+100x39
    alert_rule_test:
      - {alertname: WarmrouteOverloadFallbackHigh, eval_time: 39m, exp_alerts: []}
      - alertname: WarmrouteOverloadFallbackHigh
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: r, severity: warning}
            exp_annotations:
              summary: Over a quarter of requests leave their warm replica because it is busy. Add replicas.
  - interval: 1m
    input_series:
      - series: 'warmroute_prediction_drift{job="r",model="m"}'
        values: 0x5 1x5 0x10 1x20
    alert_rule_test:
      - {alertname: WarmroutePredictionDrift, eval_time: 20m, exp_alerts: []}
      - alertname: WarmroutePredictionDrift
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: r, severity: warning, model: m}
            exp_annotations:
              summary: Predicted and actual cached tokens disagree. Check the tokenizer and chat template.
  - interval: 1m
    input_series:
      - series: 'warmroute_redis_up{job="r"}'
        values: 1x5 0x2 1x5 0x10
    alert_rule_test:
      - {alertname: WarmrouteRedisLost, eval_time: 12m, exp_alerts: []}
      - alertname: WarmrouteRedisLost
        eval_time: 24m
        exp_alerts:
          - exp_labels: {job: r, severity: warning}
            exp_annotations:
              summary: A router cannot use Redis. Requests are served, with less reuse.
  - interval: 1m
    input_series:
      - series: 'warmroute_requests_total{job="r",status="200"}'
        values: 0+100x40
      - series: 'warmroute_requests_total{job="r",status="429"}'
        values: 0+100x40
      - series: 'warmroute_requests_total{job="r",status="503"}'
        values: 0+5x20 130+30x19
    alert_rule_test:
      - {alertname: WarmrouteErrorsHigh, eval_time: 19m, exp_alerts: []}
      - alertname: WarmrouteErrorsHigh
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: r, severity: critical}
            exp_annotations:
              summary: Over 5% of requests end in a server error. warmroute_errors_total and the log name the cause.
  - interval: 1m
    input_series:
      - series: 'warmroute_first_token_seconds_bucket{job="r",model="m",le="8.0"}'
        values: 0+98x30 3020+80x39
      - series: 'warmroute_first_token_seconds_bucket{job="r",model="m",le="15.0"}'
        values: 0+100x70
      - series: 'warmroute_first_token_seconds_bucket{job="r",model="m",le="+Inf"}'
        values: 0+100x70
      - series: 'warmroute_first_token_seconds_count{job="r",model="m"}'
        values: 0+100x70
    alert_rule_test:
      - {alertname: WarmrouteFirstTokenSlow, eval_time: 29m, exp_alerts: []}
      - alertname: WarmrouteFirstTokenSlow
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: r, severity: warning, model: m}
            exp_annotations:
              summary: Over 5% of streams wait more than 8 s for their first token. Add replicas, or look for lost reuse.
  - interval: 1m
    input_series:
      - series: 'warmroute_requests_total{job="r",status="200"}'
        values: 0+100x70
      - series: 'warmroute_queue_wait_seconds_sum{job="r"}'
        values: 0+50x30 1800+300x39
    alert_rule_test:
      - {alertname: WarmrouteQueueing, eval_time: 29m, exp_alerts: []}
      - alertname: WarmrouteQueueing
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: r, severity: warning}
            exp_annotations:
              summary: Requests wait over a second on average in the routers' queues, or are refused by them. Add replicas.
  - interval: 1m
    input_series:
      - series: 'warmroute_errors_total{job="r",code="invalid_api_key"}'
        values: 0+9x70
      - series: 'warmroute_errors_total{job="r",code="queue_full"}'
        values: 0x10 40x20 45+5x30
    alert_rule_test:
      - {alertname: WarmrouteQueueing, eval_time: 29m, exp_alerts: []}
      - alertname: WarmrouteQueueing
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: r, severity: warning}
            exp_annotations:
              summary: Requests wait over a second on average in the routers' queues, or are refused by them. Add replicas.
  - interval: 1m
    input_series:
      - series: 'warmroute_replicas_needed{job="r",model="m",pod="a"}'
        values: 4.5x30 7x40
      - series: 'warmroute_replicas_needed{job="r",model="m",pod="b"}'
        values: 4.5x30 7x40
      - series: 'warmroute_replicas_serving{job="r",model="m",pod="a"}'
        values: 4x70
    alert_rule_test:
      - {alertname: WarmrouteTooFewReplicas, eval_time: 40m, exp_alerts: []}
      - alertname: WarmrouteTooFewReplicas
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: r, severity: warning, model: m}
            exp_annotations:
              summary: This model needs over a quarter more replicas than it has. Add some, or check the autoscaler's maximum.
  - interval: 1m
    input_series:
      - series: 'warmroute_tenants_stale{job="r",pod="a"}'
        values: 0x30
      - series: 'warmroute_tenants_stale{job="r",pod="b"}'
        values: 0x5 1x2 0x5 1x15
    alert_rule_test:
      - {alertname: WarmrouteTenantsStale, eval_time: 12m, exp_alerts: []}
      - alertname: WarmrouteTenantsStale
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: r, severity: warning}
            exp_annotations:
              summary: An edit of the tenants was not applied, so a revoked key may still work. The log says why.
  - interval: 1m
    input_series:
      - series: 'warmroute_route_closed{job="r",replica="a",route="/v1/messages"}'
        values: _x10 1x15
    alert_rule_test:
      - {alertname: WarmrouteRouteClosed, eval_time: 12m, exp_alerts: []}
      - alertname: WarmrouteRouteClosed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: r, severity: warning, route: /v1/messages}
            exp_annotations:
              summary: A replica does not honour cache_salt on this route, so tenants cannot use it there. Upgrade vLLM.
  - interval: 1m
    input_series:
      - series: 'warmroute_usage_log_failing{job="r",pod="a"}'
        values: 0x5 1x2 0x5 1x15
    alert_rule_test:
      - {alertname: WarmrouteUsageLogFailing, eval_time: 12m, exp_alerts: []}
      - alertname: WarmrouteUsageLogFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: r, severity: warning}
            exp_annotations:
              summary: A router cannot write its usage log, and will lose lines once 200,000 wait. Free its disk, or mend its reader.
  - interval: 1m
    input_series:
      - series: 'warmroute_config_stale{job="r",pod="a"}'
        values: 1x40
      - series: 'warmroute_tenants_stale{job="r",pod="a"}'
        values: 1x20 0x20
    alert_rule_test:
      - {alertname: WarmrouteConfigStale, eval_time: 20m, exp_alerts: []}
      - alertname: WarmrouteConfigStale
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: r, severity: warning}
            exp_annotations:
              summary: An edit of the config is not in force. The status page names the setting.
