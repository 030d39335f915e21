#!/usr/bin/env bash
# For packages.rs: commits the tree as it is now, and installs ckpt from that repository.
#
#   cargo-install.sh CARGO CHECKOUT SCRATCH PREFIX      SCRATCH is a new folder in target/tmp
set -euo pipefail
readonly cargo=$1 checkout=$2 scratch=$3 prefix=$4
readonly name=ckpt-install-test-$$ ours=$scratch/../.. target=$scratch/target
trap 'rm -rf "${CARGO_HOME:-$HOME/.cargo}"/git/{db,checkouts}/"$name"-*' EXIT

mkdir -p "$scratch/$name" "$target/debug/deps"
cd "$scratch/$name"
tar -C "$checkout" --exclude=.git --exclude=./target --exclude-caches-all -c . | tar -x --no-same-owner
git init -q
git add -A
git -c user.name=test -c user.email=test@localhost commit -q --no-verify --no-gpg-sign -m 'The tree under test'

# Start from the dependencies that are already compiled, but from none of our own packages: cargo
# never looks for changes in a git checkout, so it would take those as they are.
tar -C "$ours" --format=posix --exclude='ckpt-*' --exclude='libckpt*' -c debug/.fingerprint debug/build embedded |
    tar -C "$target" -x
find "$ours/debug/deps" -name 'lib*' ! -name 'libckpt*' -exec ln -t "$target/debug/deps" {} +

CARGO_INCREMENTAL=0 "$cargo" install --color never --locked --debug --git "file://$PWD" ckpt \
    --root "$prefix" --target-dir "$target" 2>&1
