#!/usr/bin/env bash
# Runs the experiments of docs/flow.md on a fat tree of Open vSwitch bridges, and leaves spines.svg and result.json in
# the folder given. Run it as root or with sudo at hand, on an idle machine.
set -euo pipefail
if (($# != 1)) || [[ $1 == -* ]]; then
    echo "usage: $0 FOLDER" >&2
    exit 2
fi
mkdir -p "$1"
folder=$(realpath "$1")
cd "$(dirname "$0")/.."
source scripts/common.sh

scripts/setup-tests.sh
install_compilers
build_release
cargo build --locked --quiet --package ckpt-tests --bin flow-demo
say "Running the experiments"
# The log has the output of every command, which only matters if one fails.
as_root env CKPT_BIN="$release/ckpt" timeout --foreground --signal=KILL 30m "$release/../debug/flow-demo" "$folder" \
    2>"$folder/log" || fail "an experiment has failed; see $folder/log"
