#!/usr/bin/env bash
# Installs what the tests need and this machine lacks: Debian's packages, and in the tools folder
# (CKPT_TEST_TOOLS, or /opt/ckpt-test) CRIU and, from conda-forge, newer MPI libraries and an S3 server.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
umask 022

readonly tools=${CKPT_TEST_TOOLS:-/opt/ckpt-test}

install_packages \
    gcc g++ gfortran libc6-dev binutils git \
    mpich libmpich-dev openmpi-bin libopenmpi-dev libpmix-dev \
    lammps hpcc netpipe-mpich2 python3-mpi4py python3-numpy \
    iproute2 nftables procps util-linux openssh-client openssh-server rsync \
    munge slurmctld slurmd slurm-client debootstrap

[[ -d $tools ]] || as_root install -d -o "$(id -u)" -g "$(id -g)" "$tools"
[[ -n ${HYDRA_CKPOINT_CRIU:-} ]] || install_criu "$tools/criu"

conda=$(type -P micromamba mamba conda | sed -n 1p) || true

# conda_prefix NAME PACKAGE...
conda_prefix() {
    local prefix=$tools/$1
    shift
    # The history is written last, so an install that was cut short is done again.
    ! grep -qs '^# update specs' "$prefix/conda-meta/history" || return 0
    if [[ -z $conda ]]; then
        echo "No micromamba, mamba or conda: leaving out $*" >&2
        return
    fi
    say "Installing $* from conda-forge"
    rm -rf "$prefix"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

conda_prefix mpich5 mpich=5.0.2 mpi4py numpy
conda_prefix mpich3 mpich=3.4.3
conda_prefix openmpi5 openmpi=5
conda_prefix seaweedfs seaweedfs
