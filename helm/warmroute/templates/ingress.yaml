{{- if .Values.ingress.enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
  {{- $https := dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
  {{- $own := eq (include "warmroute.scheme" .) "https" | ternary $https dict }}
  annotations: {{ mergeOverwrite $own (.Values.ingress.annotations | default dict) | toJson }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - secretName: {{ . }}
      hosts: {{ list $.Values.ingress.host | compact | toJson }}
  {{- end }}
  rules:
    - host: {{ .Values.ingress.host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "warmroute.name" . }}
                port: {name: http}
{{- end }}
