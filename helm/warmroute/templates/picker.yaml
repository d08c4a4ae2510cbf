{{- if .Values.picker.enabled }}
---
# Apart from the API's Service: whoever can ask the picker sees salts and vLLM's key.
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list . "-picker" "picker") | nindent 2 }}
spec:
  selector:
    {{- include "warmroute.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: grpc-ext-proc, port: 9002, targetPort: picker, appProtocol: http2}
{{- if not .Values.picker.existingPool }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "warmroute.metadata" (list . "" "picker") | nindent 2 }}
spec:
  selector:
    matchLabels: {{ toJson .Values.picker.podLabels }}
  targetPorts:
    {{- range .Values.picker.targetPorts }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "warmroute.name" . }}-picker
    port: {number: 9002}
    failureMode: {{ .Values.picker.failureMode }}
{{- end }}
{{- end }}
