# The server, for NVIDIA GPUs or the CPU. See docs/deployment.md.
FROM debian:bookworm-slim

# Triton's launchers and the CPU's kernels are compiled as the server starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# torch's wheel brings CUDA's libraries, and the container's runtime brings the driver.
ENV PATH=/opt/stateline/bin:$PATH
COPY constraints.txt /src/
RUN python3 -m venv /opt/stateline \
    && pip install --no-cache-dir --constraint /src/constraints.txt torch

# The second package adds the `vllm` command, which charts run.
COPY . /src
RUN pip install --no-cache-dir "/src[otel]" /src/stateline-as-vllm \
    && stateline-as-vllm \
    && useradd --create-home --uid 1000 stateline \
    && install --directory --owner stateline /cache

USER 1000
ENV STATELINE_HOST=0.0.0.0 XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
EXPOSE 8000
ENTRYPOINT ["stateline", "serve"]
