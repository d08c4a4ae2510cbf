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
