#!/usr/bin/env bash
# Runs the torture tests of the network, of scripts and of the stand-in libfabric at full size.
# It needs what scripts/test.sh needs.
set -euo pipefail
cd "$(dirname "$0")/.."

CKPT_TORTURE_CHECKPOINTS=${CKPT_TORTURE_CHECKPOINTS:-500} CKPT_TORTURE_RESTARTS=${CKPT_TORTURE_RESTARTS:-50} \
    scripts/test.sh --test network --test scripts -- torture --skip stand_in
CKPT_TORTURE_CHECKPOINTS=${CKPT_TORTURE_CHECKPOINTS:-1000} CKPT_TORTURE_RESTARTS=${CKPT_TORTURE_RESTARTS:-100} \
    scripts/test.sh --test network stand_in
