{{- if .Values.httpRoute.enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - name: {{ include "warmroute.name" . }}
          port: {{ .Values.service.port }}
      timeouts: {request: 0s}  # none: an answer may stream for an hour
{{- end }}
