# Any base with Python 3.11 or later, and its venv module, will do.
ARG BASE=docker.io/library/python:3.12-slim

FROM ${BASE} AS build
COPY requirements.txt /src/
RUN python -m venv /opt/warmroute \
    && /opt/warmroute/bin/pip install --no-cache-dir -r /src/requirements.txt
COPY pyproject.toml README.md /src/
COPY router /src/router
RUN /opt/warmroute/bin/pip install --no-cache-dir --no-deps /src \
    && /opt/warmroute/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/warmroute /opt/warmroute
ENV PATH=/opt/warmroute/bin:$PATH HF_HOME=/tmp/huggingface WARMROUTE_HOST=0.0.0.0
USER 65532:65532
EXPOSE 8000 9000 9002 9003
ENTRYPOINT ["warmroute"]
CMD ["serve"]
