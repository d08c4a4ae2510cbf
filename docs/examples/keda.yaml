# Scales the pool so that about half a second of prefill waits for each replica. It needs KEDA and
# the Prometheus Operator, and works with a release of any name and with the chart's defaults.
# For a namespace other than `default`, change it in all three places.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: warmroute-scaling
  namespace: default
  # Add the labels, if any, that your Prometheus's podMonitorSelector asks for.
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: warmroute, app.kubernetes.io/component: router}
  podMetricsEndpoints:
    - port: admin
      interval: 15s
      # Only this metric, so that nothing counts twice beside the chart's ServiceMonitor.
      metricRelabelings:
        - {sourceLabels: [__name__], regex: warmroute_queued_work_seconds, action: keep}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
  namespace: default
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 2
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Each replica that goes takes its cache along, so shrink slowly.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 600}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # `max by (pod)` counts a router once, however many jobs scrape it.
        query: sum(max by (pod) (avg_over_time(warmroute_queued_work_seconds{namespace="default"}[2m])))
        threshold: "0.5"
        # An empty result is an error, which keeps the pool as it is. As a zero it would shrink it.
        ignoreNullValues: "false"
