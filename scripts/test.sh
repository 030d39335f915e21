#!/usr/bin/env bash
# Installs what the tests need, builds ckpt, and runs every test. Run it as root or with sudo at hand.
# Arguments go to `cargo test`, as in `scripts/test.sh --test acceptance`.
#
# Tests that need conda-forge or a Docker engine are left out, by name, on a machine without them.
# With CI=true that is a failure.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

scripts/setup-tests.sh
install_compilers

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The image is mostly a wait for downloads, so it is made while the compiler has the processors.
if as_root docker info >/dev/null 2>&1; then
    as_root nice docker/prepare.sh "${CKPT_TEST_TOOLS:-/opt/ckpt-test}/docker" >"$work/docker.log" 2>&1 &
fi
build_for_tests
scripts/build-first-release.sh
say "Building the tests"
cargo test --workspace --locked --no-run --quiet "$@"
for preparation in $(jobs -p); do
    wait "$preparation" || cat "$work/docker.log"
done

# Each test binary runs as root, under a time limit that a frozen process cannot ignore.
runner=(timeout --signal=KILL 20m)
[[ ! -t 0 ]] || runner=(timeout --foreground "${runner[@]:1}")
((EUID == 0)) || runner=(sudo --preserve-env "${runner[@]}")
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=${runner[*]}
export CKPT_BIN=$release/ckpt CKPT_TEST_LEFT_OUT=$work/left-out
export CKPT_TEST_DEADLINE=${CKPT_TEST_DEADLINE:-300}
# A test runs several ranks, so more than one test per processor only slows each of them down.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$(($(nproc) < 8 ? $(nproc) : 8))}

say "Running the tests"
status=0
cargo test --workspace --locked --no-fail-fast "$@" </dev/null || status=$?
(($#)) || scripts/test-guests.sh --core || status=$?

if [[ -s $CKPT_TEST_LEFT_OUT ]]; then
    say "Tests were left out, as this machine lacks conda-forge's packages or a Docker engine"
    sort -u "$CKPT_TEST_LEFT_OUT"
    [[ ${CI:-} != true ]] || status=1
fi
exit "$status"
