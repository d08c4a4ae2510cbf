apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector:
    {{- include "warmroute.selector" (list . "router") | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
      {{- if eq (include "warmroute.scheme" .) "https" }}
      appProtocol: https
      {{- end }}
---
# Apart from the API's Service, so that no LoadBalancer or Ingress can expose it.
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list . "-admin" "admin") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "warmroute.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: admin, port: 9000, targetPort: admin}
