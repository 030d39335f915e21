//! Generates the types of CRIU's images, and builds the code that runs inside a job.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs, process::Command};

/// Each package under `resident/` that `embedded.rs` includes, and the file that it makes.
const RESIDENT_PACKAGES: [(&str, &str); 6] = [
    ("ckpt-fabric", "libckpt_fabric.so"),
    ("ckpt-flow-tags", "libckpt_flow_tags.so"),
    ("ckpt-criu-shim", "libckpt_criu_shim.so"),
    ("ckpt-job-root", "ckpt-job-root"),
    ("ckpt-preload", "libckpt_preload.so"),
    ("ckpt-mpi-hooks", "libckpt_mpi_hooks.so"),
];

/// The outer build's lints and flags are not for those packages: `target-cpu=native` would tie images to one
/// kind of host.
const OUTER_SETTINGS: [&str; 5] =
    ["RUSTC_WORKSPACE_WRAPPER", "CLIPPY_ARGS", "CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "CARGO_BUILD_TARGET"];

fn main() {
    generate_criu_image_types();
    build_resident_packages(&PathBuf::from(cargo_variable("OUT_DIR")));
}

/// Uses the parser that is written in Rust, so that a build needs no `protoc`.
fn generate_criu_image_types() {
    const SCHEMA: &str = "src/criu/images/images.proto";
    println!("cargo::rerun-if-changed={SCHEMA}");
    protobuf_codegen::Codegen::new()
        .pure()
        .include("src/criu/images")
        .input(SCHEMA)
        .customize(protobuf_codegen::Customize::default().lite_runtime(true))
        .cargo_out_dir("criu_images")
        .run_from_script();
}

/// Stable cargo cannot depend on another package's binary, so this runs a second cargo.
fn build_resident_packages(out: &Path) {
    println!("cargo::rerun-if-changed=../resident");
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. One folder beside the profiles serves them all.
    let target = out.ancestors().nth(4).unwrap_or(out).join("embedded");

    let mut cargo = Command::new(cargo_variable("CARGO"));
    cargo.args(["build", "--profile", "resident", "--manifest-path", "../Cargo.toml", "--target-dir"]).arg(&target);
    cargo.arg("--target").arg(cargo_variable("TARGET"));
    // The outer cargo holds the lock on its own build folder.
    cargo.env("CARGO_BUILD_BUILD_DIR", &target);
    for (package, _) in RESIDENT_PACKAGES {
        cargo.args(["--package", package]);
    }
    for name in OUTER_SETTINGS {
        cargo.env_remove(name);
    }
    assert!(cargo.status().expect("cannot run cargo").success(), "the packages under resident/ did not build");

    let built = target.join(cargo_variable("TARGET")).join("resident");
    for (_, file) in RESIDENT_PACKAGES {
        fs::copy(built.join(file), out.join(file)).unwrap_or_else(|error| panic!("cannot copy {file}: {error}"));
    }
}

fn cargo_variable(name: &str) -> OsString {
    env::var_os(name).unwrap_or_else(|| panic!("cargo did not set {name}"))
}
