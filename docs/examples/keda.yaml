# Scales a pool to `warmroute_replicas_needed`. It needs KEDA and the Prometheus Operator, and works
# with a release of any name and with the chart's defaults. For a namespace other than `default`,
# change it in all three places. With several models, make a ScaledObject for each, and add
# model="NAME" to its query.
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
        - {sourceLabels: [__name__], regex: warmroute_replicas_needed, action: keep}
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
        # Each replica that goes takes its cache along, so shrink slowly. Keep the window longer
        # than a replica takes to start.
        scaleDown:
          stabilizationWindowSeconds: 1800
          policies: [{type: Percent, value: 10, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Each router gives the figure for the whole fleet, so take the maximum and not the sum.
        query: max(avg_over_time(warmroute_replicas_needed{namespace="default"}[2m]))
        threshold: "1"
        # An empty result is an error, which keeps the pool as it is. As a zero it would shrink it.
        ignoreNullValues: "false"
