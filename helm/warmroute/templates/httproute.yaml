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
        {{- if .Values.picker.enabled }}
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: {{ include "warmroute.pool" . }}
        {{- else }}
        - name: {{ include "warmroute.name" . }}
          port: {{ .Values.service.port }}
        {{- end }}
      {{- if .Values.httpRoute.timeouts }}
      timeouts: {{ toJson .Values.httpRoute.timeouts }}
      {{- end }}
{{- end }}
