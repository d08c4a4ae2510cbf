{{- define "warmroute.name" -}}
{{- $base := .Values.nameOverride | default .Chart.Name -}}
{{- $name := contains $base .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $base) -}}
{{- .Values.fullnameOverride | default $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{/* Takes the root and a component's name. */}}
{{- define "warmroute.selector" -}}
app.kubernetes.io/name: {{ (first .).Values.nameOverride | default "warmroute" | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root, a component's name and more labels. Those that selectors use always win. */}}
{{- define "warmroute.labels" -}}
{{- $own := include "warmroute.selector" (initial .) | fromYaml -}}
{{- merge $own (last . | default dict) ((first .).Values.commonLabels | default dict) | toYaml -}}
{{- end }}

{{/* Takes the root, a suffix for the name, a component's name, and perhaps {labels, namespace}. */}}
{{- define "warmroute.metadata" -}}
{{- $root := first . -}}
{{- $more := eq (len .) 4 | ternary (last .) dict -}}
{{- $labels := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $namespace := $more.namespace | default $root.Release.Namespace -}}
{{- /* Releases of one name, in several namespaces, may share vLLM's. */ -}}
{{- $owner := eq $namespace $root.Release.Namespace | ternary "" (print $root.Release.Namespace ".") -}}
name: {{ $more.name | default (print $owner (include "warmroute.name" $root) (index . 1)) | quote }}
namespace: {{ $namespace | quote }}
labels:
  {{- include "warmroute.labels" (list $root (index . 2) (merge $labels ($more.labels | default dict))) | nindent 2 }}
{{- end }}

{{- define "warmroute.image" -}}
{{- with .Values.image.digest }}{{ $.Values.image.repository }}@{{ . }}
{{- else }}{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ end -}}
{{- end }}

{{- define "warmroute.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "warmroute.name" .) "default") -}}
{{- end }}

{{- define "warmroute.pool" -}}
{{- .Values.picker.existingPool | default (include "warmroute.name" .) -}}
{{- end }}

{{/* The namespaces that vLLM runs in, as a JSON list. */}}
{{- define "warmroute.vllmNamespaces" -}}
{{- $found := list .Release.Namespace -}}
{{- if not .Values.picker.enabled -}}
{{- $found = list -}}
{{- range concat (list .Values.vllm.service) .Values.vllm.moreServices .Values.vllm.prefillServices -}}
{{- $found = append $found (contains "/" . | ternary (dir .) ($.Values.vllm.namespace | default $.Release.Namespace)) -}}
{{- end -}}
{{- end -}}
{{- uniq $found | toJson -}}
{{- end }}

{{/* Not empty if callers are told apart, so that their requests need a salt. */}}
{{- define "warmroute.hasTenants" -}}
{{- if or (include "warmroute.tenantsSecret" .) (kindIs "map" .Values.config.tenant_defaults) }}true{{ end -}}
{{- end }}

{{/* Not empty if the chart sends the usage log to standard output. */}}
{{- define "warmroute.logsUsage" -}}
{{- $hasTenants := or (include "warmroute.hasTenants" .) .Values.config.tenants_file -}}
{{- $isEnabled := dig "enabled" true (.Values.usageLog | default dict) -}}
{{- if and $hasTenants $isEnabled (not .Values.config.usage_log) }}true{{ end -}}
{{- end }}

{{- define "warmroute.tenantsSecret" -}}
{{- if .Values.tenants.list }}{{ include "warmroute.name" . }}-tenants
{{- else }}{{ .Values.tenants.existingSecret }}{{ end -}}
{{- end }}

{{- define "warmroute.redisPassword" -}}
valueFrom:
  secretKeyRef:
    name: {{ .Values.redis.existingSecret | default (printf "%s-redis" (include "warmroute.name" .)) }}
    key: {{ .Values.redis.key }}
{{- end }}

{{/* The name and key of the Secret, as a secretKeyRef. */}}
{{- define "warmroute.adminToken" -}}
name: {{ (.Values.adminToken).existingSecret | default (printf "%s-admin" (include "warmroute.name" .)) | quote }}
key: {{ (.Values.adminToken).key | default "admin-token" | quote }}
{{- end }}

{{/* Each Secret that the routers read as files, by its folder under /etc/warmroute. */}}
{{- define "warmroute.mountedSecrets" -}}
tenants: {{ include "warmroute.tenantsSecret" . | quote }}
picker: {{ .Values.picker.enabled | ternary .Values.picker.tlsSecret "" | quote }}
tls: {{ (.Values.tls).existingSecret | default "" | quote }}
vllm: {{ (.Values.vllm.tls).existingSecret | default "" | quote }}
{{- end }}

{{- define "warmroute.scheme" -}}
{{- if or (.Values.tls).existingSecret .Values.config.tls }}https{{ else }}http{{ end -}}
{{- end }}

{{- define "warmroute.upstreamTls" -}}
{{- if .existingSecret }}
ca_file: /etc/warmroute/vllm/ca.crt
{{- end }}
{{- with .serverName }}
server_name: {{ quote . }}
{{- end }}
{{- if .clientCertificate }}
cert_file: /etc/warmroute/vllm/tls.crt
key_file: /etc/warmroute/vllm/tls.key
{{- end }}
{{- end }}

{{/* Takes the root, a Secret's name and a key. Gives what the cluster holds, or a new value. */}}
{{- define "warmroute.keptSecret" -}}
{{- $held := lookup "v1" "Secret" (first .).Release.Namespace (index . 1) -}}
{{- dig "data" (last .) "" $held | default (randAlphaNum 64 | b64enc) -}}
{{- end }}

{{- define "warmroute.podSecurity" -}}
enableServiceLinks: false
securityContext: {{ toJson (.Values.podSecurityContext | default dict) }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "warmroute.containerSecurity" -}}
securityContext: {{ toJson (.Values.securityContext | default dict) }}
{{- end }}

{{- define "warmroute.discovery" -}}
namespace: {{ .Values.vllm.namespace | default .Release.Namespace | quote }}
{{- if .Values.picker.enabled }}
inference_pool: {{ include "warmroute.pool" . | quote }}
{{- else }}
services: {{ prepend .Values.vllm.moreServices .Values.vllm.service | toJson }}
{{- with .Values.vllm.prefillServices }}
prefill_services: {{ toJson . }}
{{- end }}
{{- if .Values.vllm.podRoles }}
pod_roles: true
{{- end }}
{{- with .Values.vllm.port }}
port: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "warmroute.picker" -}}
port: 9002
health_port: 9003
tls: {{ .Values.picker.tls }}
{{- if .Values.picker.tlsSecret }}
cert_file: /etc/warmroute/picker/tls.crt
key_file: /etc/warmroute/picker/tls.key
{{- end }}
{{- if .Values.picker.verifyGateway }}
client_ca_file: /etc/warmroute/picker/ca.crt
{{- end }}
{{- end }}

{{- define "warmroute.config" -}}
{{- $kubernetes := include "warmroute.discovery" . | fromYaml -}}
{{- $shutdown := dict "delay_s" .Values.shutdown.delaySeconds "deadline_s" .Values.shutdown.deadlineSeconds -}}
{{- $pool := printf "%s.%s" .Release.Namespace .Release.Name -}}
{{- $config := dict "kubernetes" $kubernetes "shutdown" $shutdown "pool" $pool "log_format" "json" -}}
{{- if .Values.redis.bundled -}}
{{- $_ := set $config "redis" (printf "redis://%s-redis:6379" (include "warmroute.name" .)) -}}
{{- else if .Values.redis.externalUrl -}}
{{- $_ := set $config "redis" .Values.redis.externalUrl -}}
{{- end -}}
{{- if include "warmroute.tenantsSecret" . -}}
{{- $_ := set $config "tenants_file" "/etc/warmroute/tenants/tenants.yaml" -}}
{{- end -}}
{{- if include "warmroute.logsUsage" . -}}
{{- $_ := set $config "usage_log" "-" -}}
{{- end -}}
{{- if .Values.picker.enabled -}}
{{- $_ := set $config "picker" (include "warmroute.picker" . | fromYaml) -}}
{{- end -}}
{{- if (.Values.tls).existingSecret -}}
{{- $_ := set $config "tls" (dict "cert_file" "/etc/warmroute/tls/tls.crt" "key_file" "/etc/warmroute/tls/tls.key") -}}
{{- end -}}
{{- with include "warmroute.upstreamTls" (.Values.vllm.tls | default dict) | fromYaml -}}
{{- $_ := set $config "upstream_tls" . -}}
{{- $_ := set $kubernetes "scheme" "https" -}}
{{- end -}}
{{- if .Values.tokenizer.volume -}}
{{- $_ := set $config "tokenizer" (clean (printf "/etc/warmroute/tokenizer/%s" .Values.tokenizer.subPath)) -}}
{{- end -}}
{{- mergeOverwrite $config (deepCopy .Values.config) | toYaml -}}
{{- end }}
