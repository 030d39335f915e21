# shellcheck shell=bash
# What the other scripts share. They source it from the root of the checkout.

checkout=$PWD

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

say() {
    printf '\n== %s\n' "$*"
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || fail "this needs root or sudo: $*"
        sudo "$@"
    fi
}

# Once per script, and only if something is to be installed.
update_package_lists() {
    [[ -z ${lists_updated:-} ]] || return 0
    command -v apt-get >/dev/null || fail "this needs Debian's apt"
    # Someone else's repository may be out of reach; a package that is then missing fails the install.
    as_root apt-get -qq update || true
    lists_updated=yes
}

# Installs those of the named Debian packages that are missing.
install_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    update_package_lists
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=600 install --yes --no-install-recommends "${missing[@]}"
}

# install_conda_prefix FOLDER PACKAGE...: installs packages from conda-forge, unless the folder has them.
install_conda_prefix() {
    local prefix=$1 conda
    shift
    # The history is written last, so an install that was cut short is done again.
    ! grep -qs '^# update specs' "$prefix/conda-meta/history" || return 0
    conda=$(type -P micromamba mamba conda | sed -n 1p) || true
    if [[ -z $conda ]]; then
        echo "No micromamba, mamba or conda: leaving out $*" >&2
        return
    fi
    say "Installing $* from conda-forge"
    rm -rf "$prefix"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# Leaves a C compiler and a Rust that is new enough on PATH.
install_compilers() {
    local needed version suffix
    install_packages gcc libc6-dev ca-certificates
    needed=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
    command -v cargo >/dev/null || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    if version=$(cargo --version 2>/dev/null | cut -d' ' -f2) && dpkg --compare-versions "$version" ge "$needed"; then
        return
    fi
    update_package_lists
    # A stable release of Debian keeps a recent Rust, for its browsers, in the -web packages.
    for suffix in '' -web; do
        version=$(LC_ALL=C apt-cache policy "rustc$suffix" | sed -n 's/^ *Candidate: \([0-9].*\)/\1/p')
        if dpkg --compare-versions "$version" ge "$needed"; then
            install_packages "rustc$suffix" "cargo$suffix"
            PATH=/usr/bin:$PATH
            return
        fi
    done
    fail "this needs Rust $needed or later, which apt does not offer here. Enable Debian's security updates, or use rustup"
}

# Prints the archive that this machine's apt takes Debian itself from.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands this itself
    local query=(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian')
    [[ -n $("${query[@]}") ]] || update_package_lists >&2
    "${query[@]}" | sed -n 1p
}

# use_suite FOLDER SUITE: sets `private` to the options that make apt see only that suite, and keep its files in
# FOLDER/SUITE.
use_suite() {
    local state=$1/$2
    install_packages debian-archive-keyring
    mkdir -p "$state"/{lists/partial,cache/archives/partial}
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(debian_mirror) $2 main" >"$state/sources"
    private=(-qq -o "Dir::Etc::SourceList=$state/sources" -o Dir::Etc::SourceParts=- -o Debug::NoLocking=1
        -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${private[@]}" update
}

# Puts a CRIU in the folder given, or in the one where ckpt looks, and sets `criu` to its path.
install_criu() {
    install_packages debian-archive-keyring
    # The set-up script learns the mirror from apt's lists.
    debian_mirror >/dev/null
    # shellcheck disable=SC2034 # for the caller
    criu=$(scripts/setup-criu.sh "$@")
}

# Unpacks the sources of the first release, 0.1.0, into the folder given. Later releases must restart its
# checkpoints and keep its library API. The files get the present time, so that cargo takes them for new.
unpack_first_release() {
    local commit=2bc630ddf9bc23f27c984681c56ddaee3c62071c
    git cat-file -e "$commit^{commit}" 2>/dev/null ||
        fail "the first release, commit $commit, is not in this clone. Fetch the history: git fetch --unshallow"
    mkdir -p "$1"
    git archive "$commit" | tar --extract --touch --no-same-owner --directory "$1"
}

# Installs a C compiler whose C library is glibc 2.28, as Enterprise Linux 8 has it. It fails if there is no conda.
install_portable_toolchain() {
    toolchain=${CKPT_TOOLCHAIN:-${CKPT_TEST_TOOLS:-/opt/ckpt-test}/toolchain}
    install_conda_prefix "$toolchain" gcc_impl_linux-64=14 sysroot_linux-64=2.28 >&2
    [[ -x $toolchain/bin/x86_64-conda-linux-gnu-gcc ]]
}

# Runs a command, such as `cargo build`, with that compiler as the one for C and as Rust's linker.
with_portable_toolchain() {
    CC=$toolchain/bin/x86_64-conda-linux-gnu-gcc \
        CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$checkout/packaging/portable-cc "$@"
}

# Builds release binaries that need only glibc 2.28, and sets `release` to their folder.
build_portable() {
    local target=${CARGO_TARGET_DIR:-target}/portable
    say "Building ckpt for glibc 2.28" >&2
    with_portable_toolchain cargo build --release --locked --target-dir "$target"
    release=$(realpath "$target/release")
}

# Builds the binaries that the tests run: the portable ones, which users get, if this machine can.
build_for_tests() {
    if install_portable_toolchain; then build_portable; else build_release; fi
}

# Builds the release binaries, and sets `release` to their folder.
build_release() {
    say "Building ckpt"
    cargo build --release --locked
    # shellcheck disable=SC2034 # for the caller
    release=$(realpath "${CARGO_TARGET_DIR:-target}/release")
}
