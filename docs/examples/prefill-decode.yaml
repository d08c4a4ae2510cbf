# Prefill and decode pools. Install the chart with
#   --set vllm.service=vllm-decode --set 'vllm.prefillServices={vllm-prefill}'
# Both pools need the same model, chat template, block size and dtype. vllm-pool.yaml explains the
# settings that they share with a plain pool. No RDMA device is requested, so KV moves over TCP.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-prefill
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 10
  progressDeadlineSeconds: 2100
  selector:
    matchLabels: {app: vllm, llm-d.ai/role: prefill}
  template:
    metadata:
      labels: {app: vllm, llm-d.ai/role: prefill}
    spec:
      enableServiceLinks: false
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
            - --enable-prompt-tokens-details
            - --shutdown-timeout=120
            - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_producer"}'
          env:
            - {name: HOME, value: /scratch}
            - {name: USER, value: vllm}
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST  # where decoders come for the KV
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
            - {name: nixl, containerPort: 5600}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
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
  name: vllm-prefill
spec:
  selector: {app: vllm, llm-d.ai/role: prefill}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-decode
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 10
  progressDeadlineSeconds: 2100
  selector:
    matchLabels: {app: vllm, llm-d.ai/role: decode}
  template:
    metadata:
      labels: {app: vllm, llm-d.ai/role: decode}
    spec:
      enableServiceLinks: false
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
            - --enable-prompt-tokens-details
            - --shutdown-timeout=120
            - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
          env:
            - {name: HOME, value: /scratch}
            - {name: USER, value: vllm}
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
            - {name: nixl, containerPort: 5600}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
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
  name: vllm-decode
spec:
  selector: {app: vllm, llm-d.ai/role: decode}
  ports:
    - {name: http, port: 8000, targetPort: http}
