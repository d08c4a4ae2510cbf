{{- define "warmroute.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{/* Takes the root and a component's name. */}}
{{- define "warmroute.selector" -}}
app.kubernetes.io/name: warmroute
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root, a suffix for the name, and a component's name. Ends inside `labels`. */}}
{{- define "warmroute.metadata" -}}
{{- $root := first . -}}
name: {{ include "warmroute.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "warmroute.selector" (list $root (last .)) | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "warmroute.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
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

{{/* Takes the root, a Secret's name and a key. Gives what the cluster holds, or a new value. */}}
{{- define "warmroute.keptSecret" -}}
{{- $held := lookup "v1" "Secret" (first .).Release.Namespace (index . 1) -}}
{{- dig "data" (last .) "" $held | default (randAlphaNum 64 | b64enc) -}}
{{- end }}

{{- define "warmroute.podSecurity" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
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
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "warmroute.config" -}}
{{- $services := prepend .Values.vllm.moreServices .Values.vllm.service -}}
{{- $kubernetes := dict "services" $services "namespace" .Release.Namespace -}}
{{- with .Values.vllm.port }}{{ $_ := set $kubernetes "port" (toString .) }}{{ end -}}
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
{{- if .Values.tokenizer.volume -}}
{{- $_ := set $config "tokenizer" (clean (printf "/etc/warmroute/tokenizer/%s" .Values.tokenizer.subPath)) -}}
{{- end -}}
{{- mergeOverwrite $config (deepCopy .Values.config) | toYaml -}}
{{- end }}
