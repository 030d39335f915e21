#!/usr/bin/env bash
# Runs the torture tests of the network and of scripts at full size. It needs what scripts/test.sh needs.
set -euo pipefail
cd "$(dirname "$0")/.."

export CKPT_TORTURE_CHECKPOINTS=${CKPT_TORTURE_CHECKPOINTS:-500} CKPT_TORTURE_RESTARTS=${CKPT_TORTURE_RESTARTS:-50}
scripts/test.sh --test network --test scripts torture
