apiVersion: v2
name: warmroute
description: A cache-aware load balancer for vLLM replicas
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
