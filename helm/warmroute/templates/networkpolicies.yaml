{{- if .Values.networkPolicy.enabled }}
{{- $routers := dict "podSelector" (dict "matchLabels" (include "warmroute.selector" (list . "router") | fromYaml)) }}
# Going round the router goes round the salt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" (list . "-vllm" "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ toJson .Values.networkPolicy.vllmPodLabels }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ prepend .Values.networkPolicy.vllmAlsoFrom $routers | toJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
spec:
  podSelector: {{ toJson $routers.podSelector }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{port: admin}]
      from: {{ toJson . }}
    {{- end }}
{{- if .Values.redis.bundled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" (list . "-redis" "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmroute.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: [{{ toJson $routers }}]
{{- end }}
{{- end }}
