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
