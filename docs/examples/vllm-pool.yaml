# A vLLM pool with the flags that suit warmroute. Install the chart with vllm.service=vllm.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 3
  # An old pod goes first and frees its GPU, so a rollout needs no spare one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 10  # for the routers to check a new pod before the next old one goes
  progressDeadlineSeconds: 2100  # as long as a pod may take to stop and the next to start
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      enableServiceLinks: false  # or this Service sets VLLM_PORT, which vLLM reads
      terminationGracePeriodSeconds: 140
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: docker.io/vllm/vllm-openai:v0.33.0
          args:
            - Qwen/Qwen3-8B
            - --enable-prefix-caching
            # Lets the router check its predictions, and the canary see a hit and a miss.
            - --enable-prompt-tokens-details
            # Without it, SIGTERM cuts answers short and reports some of them as complete.
            - --shutdown-timeout=120
          env:
            - {name: HOME, value: /scratch}
            - {name: USER, value: vllm}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]  # for the routers to see that the pod is terminating
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
