# BASE is any Debian or Ubuntu image with Python 3.11 or later. Sandboxes see its tools, and those in PACKAGES.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
# To build with no package index, put wheels in ./wheels and set this to 1.
ARG PIP_NO_INDEX=0
COPY . /source
RUN python3 -m venv /opt/sandboxd \
    && /opt/sandboxd/bin/pip install --no-cache-dir --find-links /source/wheels '/source[kubernetes,mcp]' \
    && /opt/sandboxd/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
ARG PACKAGES="git curl jq less make patch procps ripgrep unzip xz-utils"
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl libseccomp2 tini ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home sandboxd \
    && install -d -o sandboxd -g sandboxd -m 711 /var/lib/sandboxd \
    && install -d -o sandboxd -g sandboxd /workspace \
    && ln -s /opt/sandboxd/bin/sandboxd /opt/sandboxd/bin/sandbox /usr/local/bin/
# Linked, and not on PATH, so that a sandbox's `python` is not the daemon's virtualenv.
COPY --from=build /opt/sandboxd /opt/sandboxd

USER 10001:10001
# The port is reachable only where it is published. Put TLS in front of it, or set SANDBOXD_TLS_CERT.
ENV SANDBOXD_LISTEN=0.0.0.0:7411 \
    SANDBOXD_INSECURE_HTTP=1 \
    SANDBOXD_STATE_DIR=/var/lib/sandboxd \
    SANDBOXD_WORKSPACE=/workspace
VOLUME /var/lib/sandboxd /workspace
EXPOSE 7411
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD for scheme in http https; do \
        curl --fail --silent --insecure --noproxy '*' "$scheme://127.0.0.1:${SANDBOXD_LISTEN##*:}/healthz" && exit; \
    done; exit 1
# Without namespaces, the processes of a guest that was ended fall to PID 1, which must reap them.
ENTRYPOINT ["tini", "--", "sandboxd"]
CMD ["serve"]
