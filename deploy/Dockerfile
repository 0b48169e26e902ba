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

# TORCH_INDEX is one of the indexes of PyTorch's builds that pytorch.org gives. Without it, the
# build is PyPI's, which on Linux brings the libraries of CUDA 13.
FROM base AS with-torch
ARG TORCH_INDEX=""
RUN pip install --group /src/pyproject.toml:torch ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
    && pip install /src && install -d -o fedkeel /cache
# Pretrained models and compiled kernels go here, since the root may be read-only.
ENV XDG_CACHE_HOME=/cache TRITON_HOME=/cache CUDA_CACHE_PATH=/cache/cuda
VOLUME /cache

# CUDA 13 needs driver 580 and a GPU of 2018 or later. For older ones, use the index of CUDA 12.6.
FROM with-torch AS client-cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
# Some of PyTorch's kernels would need a C compiler at run time.
ENV TORCH_DISABLE_NATIVE_JIT=1
# It exits if it is given no GPU, and does not train on the CPU.
ENV FEDKEEL_DEVICE=cuda
USER 10001
ENTRYPOINT ["fl-client"]

# With the index of PyTorch's CPU builds, it is a fifth of the size.
FROM with-torch AS client
ENV FEDKEEL_DEVICE=cpu
USER 10001
ENTRYPOINT ["fl-client"]
