//! Calls the functions that the stand-in libfabric has for `ckpt doctor`.

use anyhow::{Context, Result, ensure};
use ckpt_abi::fabric::Name;
use libloading::os::unix::Library;

/// An endpoint of the stand-in, which is preloaded into this process.
pub struct TrialEndpoint {
    program: Library,
    pub name: Name,
}

impl TrialEndpoint {
    /// Whether the loader finds a libfabric for the stand-in to work with.
    pub fn finds_libfabric() -> bool {
        // SAFETY: libfabric does nothing until it is first called.
        unsafe { Library::new("libfabric.so.1") }.is_ok()
    }

    pub fn open() -> Result<Self> {
        let program = Library::this();
        let mut name = Name([0; Name::BYTES]);
        // SAFETY: this is the function's signature.
        let open = unsafe { program.get::<extern "C" fn(&mut [u8; Name::BYTES]) -> bool>(b"ckpt_fabric_trial_open") };
        ensure!(open.context("the job does not use RDMA")?(&mut name.0), "no endpoint could be opened");
        Ok(Self { program, name })
    }

    pub fn connect(&self, to: Name) -> Result<()> {
        // SAFETY: this is the function's signature.
        let connect = unsafe { self.program.get::<extern "C" fn(&[u8; Name::BYTES])>(b"ckpt_fabric_trial_connect") }?;
        connect(&to.0);
        Ok(())
    }

    /// Sends `outgoing` to the peer, and returns as many bytes from whoever sends to this endpoint.
    pub fn exchange(&self, outgoing: &[u8]) -> Result<Vec<u8>> {
        type Exchange = unsafe extern "C" fn(*const u8, *mut u8, usize) -> bool;
        let mut incoming = vec![0; outgoing.len()];
        // SAFETY: this is the function's signature, and both buffers have the length.
        let has_passed = unsafe {
            self.program.get::<Exchange>(b"ckpt_fabric_trial_exchange")?(
                outgoing.as_ptr(),
                incoming.as_mut_ptr(),
                outgoing.len(),
            )
        };
        ensure!(has_passed, "a message has failed");
        Ok(incoming)
    }
}
