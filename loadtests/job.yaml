# Ten minutes of chat against the router. The Job fails if a threshold is missed.
apiVersion: batch/v1
kind: Job
metadata:
  name: warmroute-load
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 900
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: locust
          image: registry.example.com/warmroute-load:0.2.0  # built from loadtests/Dockerfile
          args:
            - --locustfile=/loadtests/locustfile.py
            - --host=http://warmroute
            - --headless
            - --only-summary
            - --users=50
            - --spawn-rate=5
            - --run-time=10m
            - --fleet-cache-tokens=1000000
            - --max-first-token-ms=2000
            - Chat
          env:
            - name: LOCUST_API_KEYS
              valueFrom:
                secretKeyRef: {name: warmroute-load, key: api-keys, optional: true}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
