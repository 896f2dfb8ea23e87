# From the repository's root:  docker build -f deploy/Dockerfile --build-arg DEVICE=cuda -t xdeepfm .
FROM python:3.11-slim-bookworm
ARG DEVICE=cuda
# torch brings its own CUDA 13, which needs an NVIDIA driver from version 580 on. GKE mounts the
# driver's files here, and NVIDIA's container toolkit goes by the last line.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=/usr/local/nvidia/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev openjdk-17-jre-headless procps \
 && rm -rf /var/lib/apt/lists/*

# The Kubernetes retraining job creates its training job with this. Match your cluster's version.
COPY --from=registry.k8s.io/kubectl:v1.37.0 /bin/kubectl /usr/local/bin/kubectl

COPY . /opt/xdeepfm
RUN cd /opt/xdeepfm \
 && pip install --no-cache-dir -c constraints.txt ".[spark,s3,serve,mlflow,${DEVICE}]" \
 && pip install --no-cache-dir -c constraints.txt --no-deps torchrec

RUN useradd --create-home --uid 1000 xdeepfm
USER 1000
WORKDIR /home/xdeepfm
CMD ["xdeepfm", "--help"]
