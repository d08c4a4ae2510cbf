apiVersion: v1
kind: Pod
metadata:
  {{- include "warmroute.metadata" (list . "-test" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "warmroute.podSecurity" . | nindent 2 }}
  containers:
    - name: test
      image: {{ include "warmroute.image" . | quote }}
      # The Service reaches only ready routers. With tenants, a caller with no key must be refused.
      command:
        - python
        - -c
        - |
          import http.client, ssl, sys
          {{- if eq (include "warmroute.scheme" .) "https" }}
          # The certificate may not name the Service, and nothing secret is sent.
          unverified = ssl._create_unverified_context()
          connection = http.client.HTTPSConnection(sys.argv[1], timeout=10, context=unverified)
          {{- else }}
          connection = http.client.HTTPConnection(sys.argv[1], timeout=10)
          {{- end }}
          connection.request("GET", "/v1/models")
          status = str(connection.getresponse().status)
          print("/v1/models answered", status)
          sys.exit(status != sys.argv[2])
      args:
        - {{ include "warmroute.name" . }}:{{ .Values.service.port }}
        - {{ include "warmroute.hasTenants" . | empty | ternary "200" "401" | quote }}
      {{- include "warmroute.containerSecurity" . | nindent 6 }}
