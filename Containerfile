# Two images. docs/containers.md says how to use them.
#   docker build --file Containerfile --target publish --tag publisher-publish .
#   docker build --file Containerfile --target generate --tag publisher-generate .
ARG BASE=python:3.12-slim

FROM ${BASE} AS installer
# torch only traces, checks and schedules, so its CPU build will do. Empty takes the index's own build.
ARG TORCH_BACKEND=cpu
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=/source/requirements.lock VIRTUAL_ENV=/opt/publisher
RUN python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv==0.14.0 \
    && python3 -m venv --without-pip /opt/publisher
WORKDIR /source
COPY . .
RUN /opt/uv/bin/uv pip install ${TORCH_BACKEND:+"--torch-backend=$TORCH_BACKEND"} ".[generate]"

FROM installer AS publish-packages
RUN /opt/uv/bin/uv pip install ${TORCH_BACKEND:+"--torch-backend=$TORCH_BACKEND"} ".[build,openvino,sign]"

FROM installer AS generate-packages
# The packages that run the graphs, such as "onnxruntime-gpu[cuda,cudnn]".
ARG RUNTIMES="onnxruntime openvino"
# hadolint ignore=SC2086
RUN set -f && /opt/uv/bin/uv pip install ${RUNTIMES}

FROM ${BASE} AS unprivileged
# Anyone may write to these, and USER is set, so that `--user` can name the owner of a mounted folder.
RUN useradd --uid 1000 --home-dir /cache --no-create-home publisher \
    && install --directory --mode 1777 /cache /work
ENV PATH=/opt/publisher/bin:$PATH HOME=/cache USER=publisher
USER 1000
WORKDIR /work

FROM unprivileged AS generate
COPY --from=generate-packages /opt/publisher /opt/publisher
ENTRYPOINT ["publisher"]
CMD ["generate", "--help"]

FROM unprivileged AS publish
COPY --from=publish-packages /opt/publisher /opt/publisher
ENTRYPOINT ["publisher"]
CMD ["publish", "--help"]
