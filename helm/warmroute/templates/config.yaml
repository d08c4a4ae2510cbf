apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
data:
  config.yaml: |
    {{- include "warmroute.config" . | nindent 4 }}
