#!/usr/bin/env bash
# Runs ckpt and its baselines in turn, and prints the ratios. docs/performance.md has the arguments.
# Run it as root or with sudo at hand, on an idle machine.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

scripts/setup-tests.sh
install_compilers
install_packages openssl zstd valgrind
build_release
cargo build --locked --quiet --package ckpt-tests --bin benchmark
cargo build --locked --quiet --release --package ckpt-tests --bin light-proxies
as_root env CKPT_BIN="$release/ckpt" "$release/../debug/benchmark" "$@"
