{{- if .Values.redis.bundled }}
# One pod and no disk: it holds only hints, and the routers write them again after a restart.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" (list . "-redis" "redis") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would split the routers between them
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "warmroute.labels" (list . "redis" dict) | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "warmroute.podSecurity" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          # Like the routers, it drops the newline of a Secret that was made with `echo`.
          command: [sh, -c, 'exec redis-server --requirepass "`printenv REDIS_PASSWORD`" "$@"', sh]
          args:
            - --save
            - ""
            - --maxmemory
            - {{ .Values.redis.maxMemory | quote }}
            - --maxmemory-policy
            - volatile-lru
          env:
            - name: REDIS_PASSWORD
              {{- include "warmroute.redisPassword" . | nindent 14 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources: {{ toJson .Values.redis.resources }}
          {{- include "warmroute.containerSecurity" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list . "-redis" "redis") | nindent 2 }}
spec:
  selector:
    {{- include "warmroute.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
