//! The per-node proxy.
/// `ckpt proxy`: to be called first thing in `main`, before any thread exists or logging is set up.
pub fn main() -> std::process::ExitCode {
    unimplemented!()
}
