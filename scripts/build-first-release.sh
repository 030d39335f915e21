#!/usr/bin/env bash
# Builds the `ckpt` of the first release from the history, into the tools folder, unless it is there already.
# The tests in tests/tests/release take checkpoints with it.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
umask 022

readonly binary=${CKPT_TEST_TOOLS:-/opt/ckpt-test}/release-0.1.0/ckpt
[[ ! -x $binary ]] || exit 0

install_compilers
say "Building the first release"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A copy of today's build saves compiling the dependencies. The folder itself cannot be shared, because cargo
# gives the two versions of our own crates the same file names.
built=${CARGO_TARGET_DIR:-target}
cargo=(cargo)
if install_portable_toolchain; then
    built+=/portable
    cargo=(with_portable_toolchain cargo)
fi
mkdir "$work/target"
for folder in release embedded; do
    [[ ! -d $built/$folder ]] || cp -a --reflink=auto "$built/$folder" "$work/target"
done
unpack_first_release "$work"

# The tests' jobs are small, and these crates build much faster without optimisation.
unoptimised=()
for package in ckpt ckpt-lib ckpt-restart; do
    unoptimised+=(--config "profile.release.package.$package.opt-level=0")
done
(cd "$work" && CARGO_TARGET_DIR=$work/target "${cargo[@]}" build --release --locked --bin ckpt "${unoptimised[@]}")

install -D "$work/target/release/ckpt" "$binary.partial"
mv "$binary.partial" "$binary"
