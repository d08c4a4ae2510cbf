{{- $name := include "warmroute.name" . }}
{{- if and (include "warmroute.hasTenants" .) (not .Values.saltSecret.existingSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "warmroute.metadata" (list . "-salt" "router") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep  # a new secret would empty every tenant's cache
data:
  {{ .Values.saltSecret.key }}: {{ include "warmroute.keptSecret" (list . (printf "%s-salt" $name) .Values.saltSecret.key) }}
{{- end }}
{{- if and .Values.redis.bundled (not .Values.redis.existingSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "warmroute.metadata" (list . "-redis" "redis") | nindent 2 }}
data:
  {{ .Values.redis.key }}: {{ include "warmroute.keptSecret" (list . (printf "%s-redis" $name) .Values.redis.key) }}
{{- end }}
{{- if not (.Values.adminToken).existingSecret }}
{{- $token := include "warmroute.adminToken" . | fromYaml }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "warmroute.metadata" (list . "-admin" "admin") | nindent 2 }}
data:
  {{ $token.key }}: {{ include "warmroute.keptSecret" (list . $token.name $token.key) }}
{{- end }}
{{- with .Values.tenants.list }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "warmroute.metadata" (list $ "-tenants" "router") | nindent 2 }}
data:
  tenants.yaml: {{ dict "tenants" . | toYaml | b64enc }}
{{- end }}
