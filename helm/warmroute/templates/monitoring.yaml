{{- if .Values.monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "warmroute.metadata" (list . "" "router" .Values.monitoring.serviceMonitor) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "admin") | nindent 6 }}
  endpoints:
    - port: admin
      interval: {{ .Values.monitoring.serviceMonitor.interval }}
{{- end }}
{{- if .Values.monitoring.alerts.enabled }}
{{- $ours := printf "job=\"%s-admin\", namespace=\"%s\"" (include "warmroute.name" .) .Release.Namespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "warmroute.metadata" (list . "" "router" .Values.monitoring.alerts) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "job=~\".+\"" $ours | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmroute.metadata" (list . "-dashboard" "router" .Values.monitoring.dashboard) | nindent 2 }}
data:
  warmroute.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
