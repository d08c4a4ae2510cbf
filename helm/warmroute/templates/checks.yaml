{{- /* What the schema cannot say in plain words. */ -}}
{{- if not .Values.image.repository }}
{{- fail "Set image.repository: no image is published, so build and push one as docs/kubernetes.md shows." }}
{{- end }}
{{- $picker := .Values.picker }}
{{- if not (or .Values.vllm.service $picker.enabled) }}
{{- fail "Set vllm.service to the name of the Service in front of your vLLM pods." }}
{{- end }}
{{- if $picker.enabled }}
{{- if eq (empty $picker.podLabels) (empty $picker.existingPool) }}
{{- fail "Set either picker.podLabels, to the labels of your vLLM pods, or picker.existingPool." }}
{{- end }}
{{- if or (ne (.Values.vllm.namespace | default .Release.Namespace) .Release.Namespace) (contains "/" .Values.vllm.service) }}
{{- fail "An InferencePool, its picker and its pods share a namespace: install the chart in vLLM's." }}
{{- end }}
{{- $hasTenants := or (include "warmroute.hasTenants" .) .Values.config.tenants_file }}
{{- if and (eq (toString $picker.failureMode) "FailOpen") $hasTenants }}
{{- fail "With tenants, picker.failureMode must be FailClose: FailOpen forwards the caller's own salt." }}
{{- end }}
{{- if and $picker.tlsSecret (not $picker.tls) }}
{{- fail "To use picker.tlsSecret, set picker.tls to true." }}
{{- end }}
{{- if and $picker.verifyGateway (not $picker.tlsSecret) }}
{{- fail "picker.verifyGateway needs picker.tlsSecret, with the authority in its ca.crt." }}
{{- end }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.gatewayFrom) }}
{{- fail "Set networkPolicy.gatewayFrom to your gateway's pods, or they reach neither the picker nor vLLM." }}
{{- end }}
{{- if and (or $hasTenants .Values.vllm.apiKeySecret.name) (not (or $picker.verifyGateway .Values.networkPolicy.enabled)) }}
{{- fail "The picker's answers hold salts and vLLM's key, so only the gateway may ask it. Set networkPolicy.enabled and networkPolicy.gatewayFrom, or picker.verifyGateway and picker.tlsSecret." }}
{{- end }}
{{- if pick (.Values.config.picker | default dict) "port" "health_port" }}
{{- fail "The chart sets the ports in config.picker itself." }}
{{- end }}
{{- end }}
{{- if and .Values.service.loadBalancerSourceRanges (ne .Values.service.type "LoadBalancer") }}
{{- fail "service.loadBalancerSourceRanges restricts nothing unless service.type is LoadBalancer." }}
{{- end }}
{{- if and (.Values.vllm.tls).clientCertificate (not .Values.vllm.tls.existingSecret) }}
{{- fail "vllm.tls.clientCertificate needs vllm.tls.existingSecret, with a tls.crt and a tls.key." }}
{{- end }}
{{- if and .Values.tenants.list .Values.tenants.existingSecret }}
{{- fail "Set tenants.list or tenants.existingSecret, not both." }}
{{- end }}
{{- if and .Values.redis.bundled .Values.redis.externalUrl }}
{{- fail "To use redis.externalUrl, set redis.bundled to false." }}
{{- end }}
{{- if regexMatch "://[^/@]*:[^/@]+@" .Values.redis.externalUrl }}
{{- fail "Leave the password out of redis.externalUrl, and name its Secret in redis.existingSecret." }}
{{- end }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.vllmPodLabels) (not (and $picker.enabled $picker.podLabels)) }}
{{- fail "Set networkPolicy.vllmPodLabels to the labels of your vLLM pods." }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
{{- fail "Set httpRoute.parentRefs to your Gateway." }}
{{- end }}
{{- range list "tenants" "salt_secret" "previous_salt_secret" "upstream_api_key" "redis_password" "admin_token" }}
{{- if hasKey $.Values.config . }}
{{- fail (printf "config.%s would be stored in a ConfigMap; use the chart's Secret values for it." .) }}
{{- end }}
{{- end }}
{{- range list "port" "admin_port" "shutdown" }}
{{- if hasKey $.Values.config . }}
{{- fail (printf "The chart sets config.%s itself; use service.port or shutdown." .) }}
{{- end }}
{{- end }}
