{{- if .Values.networkPolicy.enabled }}
{{- $routers := dict "podSelector" (dict "matchLabels" (include "warmroute.selector" (list . "router") | fromYaml)) }}
{{- $picker := .Values.picker }}
{{- $gateways := $picker.enabled | ternary .Values.networkPolicy.gatewayFrom list }}
{{- $vllm := dict "matchLabels" (.Values.networkPolicy.vllmPodLabels | default $picker.podLabels) }}
{{- $namespaces := include "warmroute.vllmNamespaces" . | fromJsonArray }}
{{- range $namespace := $namespaces }}
---
# Going round the router goes round the salt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" (list $ "-vllm" "router" (dict "namespace" $namespace)) | nindent 2 }}
spec:
  podSelector: {{ toJson $vllm }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{ toJson $routers.podSelector }}
          {{- if ne $namespace $.Release.Namespace }}
          namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
          {{- end }}
        {{- if or $.Values.vllm.prefillServices $.Values.vllm.podRoles ($.Values.config.kv_transfer).pulls }}
        # KV moves between vLLM pods, on ports that UCX picks by itself.
        - podSelector: {{ toJson $vllm }}
          namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $namespaces }}}
        {{- end }}
        {{- range concat $gateways $.Values.networkPolicy.vllmAlsoFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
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
    {{- with $gateways }}
    - ports: [{port: picker}, {port: picker-health}]
      from: {{ toJson . }}
    {{- end }}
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
