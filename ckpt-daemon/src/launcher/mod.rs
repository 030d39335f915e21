//! The launcher.
/// Runs the job to its end and returns the exit status. The caller prints an error and exits 125.
pub fn launch(request: crate::job::Request) -> anyhow::Result<u8> {
    unimplemented!()
}
