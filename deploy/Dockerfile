# From the repository root: docker build -f deploy/Dockerfile -t untaught:0.6.0 .
FROM python:3.12-slim

# Triton compiles its launchers at run time (gcc, libc6-dev). KubeRay's probes call bash and wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bash gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# The wheels bring CUDA, so the host supplies only the driver.
# For a V100 or a driver before 580, build with --build-arg UNTAUGHT_CUDA=12.
ARG UNTAUGHT_CUDA=13
WORKDIR /src
RUN --mount=type=bind,target=/src,rw \
    if [ "$UNTAUGHT_CUDA" = 12 ]; then export PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cu126; fi \
    && pip install --no-cache-dir .

RUN useradd --create-home --uid 1000 --user-group untaught \
    && install --directory --owner untaught --group untaught /runs

# Mount /runs: it holds the MLflow store, which has to outlive the container.
# That mount is often shared, and the cache of remote data belongs on the node's own disk.
ENV UNTAUGHT_HOME=/runs/.untaught \
    UNTAUGHT_CACHE=/tmp/untaught-cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    RAY_USAGE_STATS_ENABLED=0 \
    PYTHONUNBUFFERED=1

USER 1000:1000
WORKDIR /home/untaught
CMD ["untaught", "--help"]
