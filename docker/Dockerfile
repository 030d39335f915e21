# A host for MPI jobs under ckpt: sshd, an MPI library, CRIU, and the user `mpi`. See docs/docker.md.
#
#   cargo build --release && docker build -f docker/Dockerfile -t ckpt .

# Any Debian image whose C library is no older than that of the machine that built ckpt.
ARG BASE=debian:bookworm-slim

FROM $BASE AS runtime
ARG MPI_PACKAGES=openmpi-bin
RUN apt-get -qq update \
    && DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends \
        openssh-client openssh-server $MPI_PACKAGES \
    && apt-get clean
COPY scripts/setup-criu.sh /usr/local/lib/ckpt/
RUN /usr/local/lib/ckpt/setup-criu.sh /usr/local/lib/ckpt/criu
# Containers of one image have the same host key, so they trust each other under any name.
RUN useradd --create-home --uid 1000 --password '*' mpi \
    && mkdir -p /run/sshd \
    && echo "* $(cat /etc/ssh/ssh_host_ed25519_key.pub)" >/etc/ssh/ssh_known_hosts
WORKDIR /home/mpi
CMD ["/usr/sbin/sshd", "-D", "-e"]

FROM runtime
COPY target/release/ckpt target/release/restart /usr/local/bin/
