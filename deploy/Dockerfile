# From the repository's root:  docker build -f deploy/Dockerfile --target TARGET -t NAME .
# The targets are server, client and client-cuda.
# BASE may be any Debian image with Python 3.11 or later, whose pip may install packages.
ARG BASE=python:3.12-slim
FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 10001 --create-home fedkeel && install -d -o fedkeel /state /work
RUN pip install "pip>=25.1"
COPY pyproject.toml README.md LICENSE /src/
COPY common /src/common
COPY fl_server /src/fl_server
COPY fl_client /src/fl_client
COPY fl_lab /src/fl_lab
WORKDIR /work
ENV FEDKEEL_STATE=/state

FROM base AS server
RUN pip install --group /src/pyproject.toml:server && pip install --no-deps /src
ENV FEDKEEL_LISTEN=0.0.0.0:7070
EXPOSE 7070
USER 10001
ENTRYPOINT ["fl-server"]

# PyPI's PyTorch for Linux brings its own CUDA libraries, and the runtime adds the driver.
FROM base AS client-cuda
RUN pip install /src
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Without a working GPU it exits, and does not train on the CPU.
ENV FEDKEEL_DEVICE=cuda
USER 10001
ENTRYPOINT ["fl-client"]

# TORCH_INDEX is the index of PyTorch's CPU builds, which pytorch.org gives. They are a fifth of
# the size. Without it this image still runs on any CPU, but holds the CUDA libraries too.
FROM base AS client
ARG TORCH_INDEX=""
RUN pip install torch torchvision ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} && pip install /src
ENV FEDKEEL_DEVICE=cpu
USER 10001
ENTRYPOINT ["fl-client"]
