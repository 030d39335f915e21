//! Starting the job root, and the pipes that join it to the proxy.

pub use crate::compat::job_root::*;

use crate::host::TUNABLES_VARIABLE;
use crate::sandbox::{self, TimeNamespace};
use crate::sys::spawn::{ChildSetup, Privileges, avoid_unsaveable_rseq};
use anyhow::{Context, Result};
use ckpt_abi::{
    message::{OUTPUT_WINDOW, Program},
    paths,
};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::process::{Command, Stdio};

/// The proxy's ends of the pipes.
#[derive(Debug)]
pub struct ProxyEnds {
    pub to_root: PipeWriter,
    pub from_root: PipeReader,
    /// This carries the job root's own stdout and stderr.
    pub messages: PipeReader,
}

/// The job root's ends of the pipes.
#[derive(Debug)]
pub struct JobRootEnds {
    link_in: PipeReader,
    link_out: PipeWriter,
    messages: PipeWriter,
    /// What a new job root gets beside the proxy's own environment.
    variables: Vec<(OsString, OsString)>,
}

/// Makes the three pipes.
pub fn pipes() -> io::Result<(ProxyEnds, JobRootEnds)> {
    let (link_in, to_root) = io::pipe()?;
    let (from_root, link_out) = io::pipe()?;
    // The ranks' output passes through this. A smaller pipe only costs more calls.
    let _ = fcntl(&from_root, FcntlArg::F_SETPIPE_SZ(OUTPUT_WINDOW as i32 / 2));
    let (messages, stdout) = io::pipe()?;
    Ok((
        ProxyEnds { to_root, from_root, messages },
        JobRootEnds { link_in, link_out, messages: stdout, variables: Vec::new() },
    ))
}

impl JobRootEnds {
    /// Has a new job root's C library set up like that of `program`, since both must suit the host of a restart.
    pub fn with_loader_settings_of(self, program: &Program) -> Self {
        let setting = |name: &str| Some((name.into(), program.variable(name)?.into()));
        Self { variables: [TUNABLES_VARIABLE, "LD_BIND_NOW"].into_iter().filter_map(setting).collect(), ..self }
    }

    /// The descriptors, in the order in which an image records them.
    pub fn fds(&self) -> [BorrowedFd<'_>; 3] {
        [self.link_in.as_fd(), self.link_out.as_fd(), self.messages.as_fd()]
    }

    /// Does for a job root that has moved what it does itself only when it is told of a restart.
    pub fn set_link_nonblocking(&self) -> Result<()> {
        for fd in [self.link_in.as_fd(), self.link_out.as_fd()] {
            fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        Ok(())
    }

    /// The inodes by which CRIU knows the pipes, in the same order.
    pub fn inodes(&self) -> Result<Vec<u64>> {
        self.fds().into_iter().map(|fd| Ok(nix::sys::stat::fstat(fd)?.st_ino)).collect()
    }

    /// Starts a new job root from `scratch`. `time` is `None` outside a sandbox.
    pub fn start(self, scratch: &Path, time: Option<&TimeNamespace>) -> Result<()> {
        const _: () = assert!(paths::LINK_IN_FD == 3 && paths::LINK_OUT_FD == 4);
        crate::embedded::install(scratch).with_context(|| format!("cannot write to {}", scratch.display()))?;
        let mut command = Command::new(scratch.join(paths::JOB_ROOT));
        command
            .envs(self.variables.iter().cloned())
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(self.messages.try_clone()?)
            .stderr(self.messages.try_clone()?);
        if time.is_some() {
            let mut preload = scratch.join(paths::PRELOAD).into_os_string();
            if let Some(users_preload) = std::env::var_os("LD_PRELOAD") {
                preload.extend([":".into(), users_preload]);
            }
            command.env("LD_PRELOAD", preload);
            avoid_unsaveable_rseq(&mut command);
            sandbox::set_next_pid(sandbox::JOB_ROOT_PID)?;
        }
        let link = [self.link_in.as_fd(), self.link_out.as_fd()];
        let setup = ChildSetup { fds: &link, time_namespace: time.map(AsFd::as_fd), privileges: Privileges::User };
        let pid = setup.spawn(&mut command).context("cannot start the job root")?.id() as i32;
        anyhow::ensure!(time.is_none() || pid == sandbox::JOB_ROOT_PID, "the job root got pid {pid}");
        Ok(())
    }
}
