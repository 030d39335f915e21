#!/usr/bin/env bash
# Runs tests on Debian's older kernels, in emulated guests. It needs what scripts/test.sh needs.
#
#   scripts/test-guests.sh --core [KERNEL...]    the few tests that scripts/test.sh runs
#   scripts/test-guests.sh [KERNEL...]           all of them
#
# The kernels are 5.10, 6.1 and 6.12. If none is named, the tests of several guests at once follow.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
umask 022

holdings=(come_back::)
tracking=()
flow=(tagger::)
cluster_tests=()
left_out=()
if [[ ${1:-} == --core ]]; then
    holdings=(come_back::system_v_semaphores)
    tracking=(no_write_is_missed)
    flow=(tagger::install_and_remove)
    export CKPT_TRACKING_SEEDS=1
    cluster_tests=(a_job_on_nfs_4_outlives a_job_on_soft_roce)
    left_out=(--skip long::)
    export CKPT_GUEST_SECONDS=1200
    shift
fi
kernels=("$@")
(($#)) || kernels=(5.10 6.1 6.12)

scripts/setup-tests.sh
install_compilers
build_for_tests
export CKPT_BIN=$release/ckpt CKPT_TEST_DEADLINE=600 RUST_TEST_THREADS=1

cargo test --workspace --locked --quiet --no-run --test guest_only --test holdings --test write_tracking --test flow \
    --test guest_cluster
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

test_kernel() {
    local runner=("$PWD/tests/guest/boot.sh" "$1")
    ((EUID == 0)) || runner=(sudo --preserve-env "${runner[@]}")
    export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=${runner[*]}
    cargo test --workspace --locked --test guest_only -- "${left_out[@]}"
    cargo test --workspace --locked --test holdings -- "${holdings[@]}"
    cargo test --workspace --locked --test write_tracking -- "${tracking[@]}"
    cargo test --workspace --locked --test flow -- "${flow[@]}"
}

# Each guest uses one processor, so they run side by side.
declare -A pid_of_kernel
for kernel in "${kernels[@]}"; do
    test_kernel "$kernel" >"$logs/$kernel" 2>&1 &
    pid_of_kernel[$kernel]=$!
done
failed=()
for kernel in "${kernels[@]}"; do
    say "Running tests on Linux $kernel"
    wait "${pid_of_kernel[$kernel]}" || failed+=("$kernel")
    cat "$logs/$kernel"
done
((${#failed[@]} == 0)) || fail "tests have failed on Linux ${failed[*]}"

if (($# == 0)); then
    say "Running tests across guests"
    runner=(timeout --foreground --signal=KILL 3h)
    ((EUID == 0)) || runner=(sudo --preserve-env "${runner[@]}")
    CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=${runner[*]} \
        cargo test --workspace --locked --test guest_cluster -- "${cluster_tests[@]}"
fi
