# The base image must have Python 3.11 or later, with the venv module.
ARG BASE_IMAGE=docker.io/library/python:3.13-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --quiet --no-cache-dir "uv==0.14.*"
ENV UV_PROJECT_ENVIRONMENT=/opt/podwright UV_PYTHON_DOWNLOADS=never UV_NO_CACHE=1
WORKDIR /source
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --quiet --locked --no-install-project
COPY README.md LICENSE ./
COPY webhook webhook
# The root filesystem is read-only at run time, so compile bytecode now: only the imports of `serve`, to limit image size.
RUN /opt/uv/bin/uv sync --quiet --locked --no-editable \
    && /opt/podwright/bin/python -I -c "import webhook.cli.main, webhook.cli.serve"

FROM ${BASE_IMAGE}
COPY --from=build /opt/podwright /opt/podwright
ENV PATH=/opt/podwright/bin:$PATH
# The user must be numeric, or the kubelet cannot verify runAsNonRoot.
USER 65532:65532
EXPOSE 8443 8080
ENTRYPOINT ["podwright"]
CMD ["serve"]
