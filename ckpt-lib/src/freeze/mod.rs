//! Holding the job still.
#![allow(unused)]
/// Every thread of the job, parked in `pause` with all signals blocked. Nobody traces them.
pub struct Frozen;
impl Frozen {
    /// The living processes, parents first, the job root among them.
    pub fn pids(&self) -> Vec<i32> {
        unimplemented!()
    }
    /// "rank 3 (pid 1004, lmp)", for messages.
    pub fn describe(&self, pid: i32) -> String {
        unimplemented!()
    }
    /// Makes the process run one system call. A failure of the call comes back as minus its errno.
    pub fn syscall(&self, pid: i32, number: i64, arguments: &[u64]) -> anyhow::Result<i64> {
        unimplemented!()
    }
    /// A duplicate of the process's descriptor (`pidfd_getfd`).
    pub fn borrow_fd(&self, pid: i32, fd: i32) -> anyhow::Result<std::os::fd::OwnedFd> {
        unimplemented!()
    }
}
