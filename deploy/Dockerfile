# From the top of the checkout: docker build -f deploy/Dockerfile -t ebpfprof .
FROM debian:12-slim AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv python3-dev gcc make libc6-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY LICENSE MANIFEST.in README.md pyproject.toml setup.py ./
COPY arch arch
COPY bpf bpf
COPY build_support build_support
COPY ebpfprof ebpfprof
RUN python3 -m venv /opt/ebpfprof && /opt/ebpfprof/bin/pip install --no-cache-dir .

FROM debian:12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3 libbpf1 ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/ebpfprof /opt/ebpfprof
ENV PATH=/opt/ebpfprof/bin:$PATH
ENTRYPOINT ["ebpfprof"]
CMD ["agent", "--all"]
