# Plain Prometheus rules. The chart narrows `job=~".+"` to its own release.
groups:
  - name: warmroute
    rules:
      - alert: WarmrouteNoReplicas
        expr: max by (namespace, job) (warmroute_replicas_up{job=~".+"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router has a replica to send to. Each one's /fleet page says why.
      - alert: WarmrouteReuseCollapsed
        expr: |
          (
            sum by (namespace, job) (rate(warmroute_predicted_cached_tokens_total{job=~".+"}[10m]))
            / sum by (namespace, job) (rate(warmroute_prompt_tokens_total{job=~".+"}[10m]))
          ) < 0.5 * (
            (
              sum by (namespace, job) (rate(warmroute_predicted_cached_tokens_total{job=~".+"}[6h] offset 30m))
              / sum by (namespace, job) (rate(warmroute_prompt_tokens_total{job=~".+"}[6h] offset 30m))
            ) > 0.2
          )
          and sum by (namespace, job) (rate(warmroute_prompt_tokens_total{job=~".+"}[10m])) > 500
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Token reuse is under half its usual level. Compare two requests with `warmroute explain`.
      - alert: WarmrouteOverloadFallbackHigh
        expr: |
          sum by (namespace, job) (rate(warmroute_requests_total{job=~".+", reason="overload"}[10m]))
          / (sum by (namespace, job) (rate(warmroute_requests_total{job=~".+", reason!=""}[10m])) > 0.1)
          > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of requests leave their warm replica because it is busy. Add replicas.
      - alert: WarmroutePredictionDrift
        expr: max by (namespace, job, model) (warmroute_prediction_drift{job=~".+"} == 1 or warmroute_prompt_check{job=~".+", result="differs"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Predicted and actual cached tokens disagree. Check the tokenizer and chat template.
      - alert: WarmrouteRedisLost
        expr: min by (namespace, job) (warmroute_redis_up{job=~".+"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A router cannot use Redis. Requests are served, with less reuse.
      - alert: WarmrouteErrorsHigh
        expr: |
          sum by (namespace, job) (rate(warmroute_requests_total{job=~".+", status=~"5.."}[5m]))
          / (sum by (namespace, job) (rate(warmroute_requests_total{job=~".+"}[5m])) > 0.1)
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests end in a server error. warmroute_errors_total and the log name the cause.
      - alert: WarmrouteFirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, model, le) (rate(warmroute_first_token_seconds_bucket{job=~".+"}[10m]))) > 8
          and sum by (namespace, job, model) (rate(warmroute_first_token_seconds_count{job=~".+"}[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of streams wait more than 8 s for their first token. Add replicas, or look for lost reuse.
      - alert: WarmrouteQueueing
        expr: |
          sum by (namespace, job) (rate(warmroute_queue_wait_seconds_sum{job=~".+"}[10m]))
          / (sum by (namespace, job) (rate(warmroute_requests_total{job=~".+"}[10m])) > 0.1) > 1
          or sum by (namespace, job) (rate(warmroute_errors_total{job=~".+", code=~"queue_full|queue_timeout"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests wait over a second on average in the routers' queues, or are refused by them. Add replicas.
      - alert: WarmrouteTooFewReplicas
        expr: |
          max by (namespace, job, model) (avg_over_time(warmroute_replicas_needed{job=~".+"}[5m]))
          > 1.25 * max by (namespace, job, model) (warmroute_replicas_serving{job=~".+"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: This model needs over a quarter more replicas than it has. Add some, or check the autoscaler's maximum.
      - alert: WarmrouteTenantsStale
        expr: max by (namespace, job) (warmroute_tenants_stale{job=~".+"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An edit of the tenants was not applied, so a revoked key may still work. The log says why.
      - alert: WarmrouteRouteClosed
        expr: max by (namespace, job, route) (warmroute_route_closed{job=~".+"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica does not honour cache_salt on this route, so tenants cannot use it there. Upgrade vLLM.
      - alert: WarmrouteUsageLogFailing
        expr: max by (namespace, job) (warmroute_usage_log_failing{job=~".+"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A router cannot write its usage log, and will lose lines once 200,000 wait. Free its disk, or mend its reader.
      - alert: WarmrouteConfigStale
        expr: max by (namespace, job) (warmroute_config_stale{job=~".+"}) == 1 unless max by (namespace, job) (warmroute_tenants_stale{job=~".+"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An edit of the config is not in force. The status page names the setting.
