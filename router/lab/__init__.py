"""Simulated replicas, workloads and measuring tools. Serving never imports this."""
