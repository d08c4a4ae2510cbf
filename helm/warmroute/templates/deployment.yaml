{{- $name := include "warmroute.name" . }}
{{- $secrets := include "warmroute.mountedSecrets" . | fromYaml }}
{{- $picker := .Values.picker }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "warmroute.labels" (list . "router" .Values.podLabels) | nindent 8 }}
      annotations:
        {{- /* Running routers reload the settings that are left out. */}}
        {{- $fixed := omit (include "warmroute.config" . | fromYaml) "aliases" "drain" "cors_origins" "pass_routes" }}
        checksum/config: {{ toYaml $fixed | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "warmroute.serviceAccount" . | quote }}
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.deadlineSeconds 5 }}
      {{- include "warmroute.podSecurity" . | nindent 6 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "warmroute.selector" (list $ "router") | nindent 14 }}
        {{- end }}
      containers:
        - name: router
          image: {{ include "warmroute.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, /etc/warmroute/config/config.yaml, --host, "*"]
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9000}
            {{- if $picker.enabled }}
            - {name: picker, containerPort: 9002}
            - {name: picker-health, containerPort: 9003}
            {{- end }}
          env:
            {{- if include "warmroute.hasTenants" . }}
            {{- $salts := .Values.saltSecret.existingSecret | default (printf "%s-salt" $name) }}
            - name: WARMROUTE_SALT_SECRET
              valueFrom:
                secretKeyRef: {{ dict "name" $salts "key" .Values.saltSecret.key | toJson }}
            {{- with .Values.saltSecret.previousKey }}
            - name: WARMROUTE_PREVIOUS_SALT_SECRET
              valueFrom:
                secretKeyRef: {{ dict "name" $salts "key" . | toJson }}
            {{- end }}
            {{- end }}
            {{- if or .Values.redis.bundled .Values.redis.existingSecret }}
            - name: WARMROUTE_REDIS_PASSWORD
              {{- include "warmroute.redisPassword" . | nindent 14 }}
            {{- end }}
            {{- range $variable, $secret := dict "WARMROUTE_UPSTREAM_API_KEY" .Values.vllm.apiKeySecret "HF_TOKEN" .Values.tokenizer.huggingFaceTokenSecret }}
            {{- if $secret.name }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef: {{ toJson $secret }}
            {{- end }}
            {{- end }}
            - name: WARMROUTE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {{ include "warmroute.adminToken" . | fromYaml | toJson }}
            - {name: HF_HOME, value: /tmp/huggingface}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          {{- include "warmroute.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/warmroute/config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- range $folder, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $folder }}, mountPath: /etc/warmroute/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if .Values.tokenizer.volume }}
            - {name: tokenizer, mountPath: /etc/warmroute/tokenizer, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
        - name: tmp
          emptyDir: {sizeLimit: 2Gi}
        {{- range $folder, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $folder }}
          secret:
            secretName: {{ quote $secret }}
        {{- end }}
        {{- end }}
        {{- with .Values.tokenizer.volume }}
        - name: tokenizer
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
