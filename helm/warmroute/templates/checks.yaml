{{- /* What the schema cannot say in plain words. */ -}}
{{- if not .Values.image.repository }}
{{- fail "Set image.repository: no image is published, so build and push one as docs/kubernetes.md shows." }}
{{- end }}
{{- if not .Values.vllm.service }}
{{- fail "Set vllm.service to the name of the Service in front of your vLLM pods." }}
{{- end }}
{{- if contains "/" (join "," (prepend .Values.vllm.moreServices .Values.vllm.service)) }}
{{- fail "vllm.service takes a bare name: install the chart in the namespace of that Service." }}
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
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.vllmPodLabels) }}
{{- fail "Set networkPolicy.vllmPodLabels to the labels of your vLLM pods." }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
{{- fail "Set httpRoute.parentRefs to your Gateway." }}
{{- end }}
{{- range list "tenants" "salt_secret" "upstream_api_key" "redis_password" }}
{{- if hasKey $.Values.config . }}
{{- fail (printf "config.%s would be stored in a ConfigMap; use the chart's Secret values for it." .) }}
{{- end }}
{{- end }}
{{- range list "port" "admin_port" "shutdown" }}
{{- if hasKey $.Values.config . }}
{{- fail (printf "The chart sets config.%s itself; use service.port or shutdown." .) }}
{{- end }}
{{- end }}
