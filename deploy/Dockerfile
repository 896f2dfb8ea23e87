# From the repository's root:  docker build -f deploy/Dockerfile --build-arg DEVICE=cuda -t xdeepfm .
FROM python:3.11-slim-bookworm
ARG DEVICE=cuda

RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev openjdk-17-jre-headless procps \
 && rm -rf /var/lib/apt/lists/*

COPY . /opt/xdeepfm
RUN cd /opt/xdeepfm \
 && pip install --no-cache-dir -c constraints.txt ".[spark,s3,${DEVICE}]" \
 && pip install --no-cache-dir -c constraints.txt --no-deps torchrec

RUN useradd --create-home --uid 1000 xdeepfm
USER 1000
WORKDIR /home/xdeepfm
CMD ["xdeepfm", "--help"]
