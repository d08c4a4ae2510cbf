# From the repository's root: docker build -f loadtests/Dockerfile .
ARG BASE=docker.io/library/python:3.12-slim
FROM ${BASE}
COPY pyproject.toml README.md /src/
COPY router /src/router
RUN python -m venv /opt/locust && /opt/locust/bin/pip install --no-cache-dir /src 'locust>=2.40,<3'
COPY loadtests /loadtests
USER 65532:65532
ENTRYPOINT ["/opt/locust/bin/locust"]
