#!/usr/bin/env bash
# Runs the torture tests of the network, of scripts and of the stand-in libfabric at full size.
# It needs what scripts/test.sh needs.
set -euo pipefail
cd "$(dirname "$0")/.."

export CKPT_TORTURE_CHECKPOINTS=${CKPT_TORTURE_CHECKPOINTS:-500} CKPT_TORTURE_RESTARTS=${CKPT_TORTURE_RESTARTS:-50}
scripts/test.sh --test network --test scripts -- torture --skip stand_in

# The stand-in gets twice as many, in two runs that each fit the time limit of a test.
first_seed=${CKPT_TORTURE_SEED:-1}
for seed in "$first_seed" $((first_seed + 1)); do
    CKPT_TORTURE_SEED=$seed scripts/test.sh --test network stand_in
done
