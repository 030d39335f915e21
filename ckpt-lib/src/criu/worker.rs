//! One run of `criu swrk`, spoken to in its RPC.
//!
//! rust-criu's client lacks options that we need and has no timeout, so only its messages are used.

use super::{Criu, explain, failure::Failed};
use crate::sandbox::TimeNamespace;
use crate::sys::spawn::{ChildSetup, Privileges};
use crate::{coordinator::Progress, process};
use anyhow::{Context, Result, bail};
use ckpt_abi::paths;
use protobuf::Message;
use rust_criu::rust_criu_protobuf::rpc::{Criu_opts, Criu_req, Criu_req_type, Criu_resp};
use socket2::{Domain, Socket, Type};
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// The number of the first descriptor that CRIU is given for the job. The RPC socket is descriptor 3.
pub const FIRST_INHERITED_FD: i32 = 4;
const LOG_NAME: &str = "criu.log";
/// This level is enough to tell which process and descriptor an error is about.
const LOG_LEVEL_INFO: i32 = 3;
const PROGRESS_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A running CRIU. Dropping it kills the process.
#[derive(Debug)]
pub struct Worker {
    child: Child,
    socket: Socket,
    images: PathBuf,
    stall_timeout: Duration,
}

impl Worker {
    /// Starts CRIU, to work on the folder `images`. It gets `inherited` from [`FIRST_INHERITED_FD`] on.
    pub fn start(criu: &Criu, images: &Path, time: &TimeNamespace, inherited: &[BorrowedFd<'_>]) -> Result<Self> {
        let (socket, criu_end) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        socket.set_read_timeout(Some(PROGRESS_POLL_INTERVAL))?;
        let early_output = File::create(early_output_path())?;
        let mut command = Command::new(&criu.program);
        // A restart compares processors itself. CRIU's check would refuse one without `xsave` even to a job that has a
        // baseline, and only after files were rolled back.
        command.args(["--no-default-config", "--cpu-cap=none", "swrk", "3"]).current_dir("/");
        // CRIU keeps what it has learnt of the kernel in XDG_RUNTIME_DIR.
        command.env("XDG_RUNTIME_DIR", paths::WORK).env("LD_PRELOAD", install_shim()?).env_remove("CRIU_CONFIG_FILE");
        command.stdin(Stdio::null()).stdout(early_output.try_clone()?).stderr(early_output);
        let fds = [&[criu_end.as_fd()], inherited].concat();
        let setup = ChildSetup { fds: &fds, time_namespace: Some(time.as_fd()), privileges: Privileges::Criu };
        let child = setup.spawn(&mut command).context("it does not start")?;
        Ok(Self { child, socket, images: images.to_owned(), stall_timeout: criu.stall_timeout })
    }

    /// Asks for a dump or a restore.
    pub fn request(&mut self, kind: Criu_req_type, mut options: Criu_opts) -> Result<()> {
        options.set_images_dir_fd(-1);
        options.set_images_dir(self.images.to_string_lossy().into_owned());
        options.set_log_file(LOG_NAME.to_owned());
        options.set_log_level(LOG_LEVEL_INFO);
        self.send(&Criu_req { type_: Some(kind.into()), opts: Some(options).into(), ..Default::default() })
    }

    /// Lets CRIU go on from a notification.
    pub fn acknowledge(&mut self, externals: &[String]) -> Result<()> {
        let mut request = Criu_req::new();
        request.set_type(Criu_req_type::NOTIFY);
        request.set_notify_success(true);
        if !externals.is_empty() {
            let options = request.opts.mut_or_insert_default();
            options.set_images_dir_fd(-1);
            options.external = externals.to_vec();
        }
        self.send(&request)
    }

    /// Serves CRIU until it sends the notification `stage`, or has succeeded.
    pub fn run_until_notified(&mut self, stage: &str, externals: &[String], progress: &dyn Progress) -> Result<()> {
        loop {
            let response = self.receive(progress)?;
            match response.notify.script() {
                _ if !response.success() => return Err(self.failure(response.cr_errmsg())),
                script if script == stage || response.type_() != Criu_req_type::NOTIFY => return Ok(()),
                "query-ext-files" => self.acknowledge(externals)?,
                _ => self.acknowledge(&[])?,
            }
        }
    }

    /// Serves CRIU to the end, and takes its log out from among the images.
    pub fn finish(mut self, externals: &[String], progress: &dyn Progress) -> Result<()> {
        self.run_until_notified("", externals, progress)?;
        tracing::trace!("CRIU's log:\n{}", self.log());
        Ok(fs::remove_file(self.images.join(LOG_NAME))?)
    }

    fn send(&mut self, request: &Criu_req) -> Result<()> {
        match self.socket.send_with_flags(&request.write_to_bytes()?, libc::MSG_NOSIGNAL) {
            Ok(_) => Ok(()),
            Err(_) => Err(self.failure("it ended at once")),
        }
    }

    /// Waits for CRIU's next message, for as long as its log grows or it uses CPU time.
    fn receive(&mut self, progress: &dyn Progress) -> Result<Criu_resp> {
        let mut packet = vec![0; 1 << 16];
        let mut last_work = None;
        let mut last_progress = Instant::now();
        loop {
            match self.socket.read(&mut packet) {
                Ok(length @ 1..) => return Ok(Criu_resp::parse_from_bytes(&packet[..length])?),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Ok(0) | Err(_) => return Err(self.failure("it ended without an answer")),
            }
            let logged = fs::metadata(self.images.join(LOG_NAME)).map_or(0, |log| log.len());
            let work = Some((logged, process::cpu_ticks(self.child.id() as i32)));
            if work != last_work {
                last_work = work;
                last_progress = Instant::now();
                progress.advance(0);
            } else if last_progress.elapsed() > self.stall_timeout {
                let cause = format!("CRIU did nothing for {:?}; a file system may be hanging", self.stall_timeout);
                bail!(Failed { cause, log: self.log() });
            }
        }
    }

    fn failure(&self, reply: &str) -> anyhow::Error {
        let log = self.log();
        Failed { cause: explain::first_errors(&log, reply), log }.into()
    }

    fn log(&self) -> String {
        let parts = [early_output_path(), self.images.join(LOG_NAME)].map(|path| fs::read(path).unwrap_or_default());
        String::from_utf8_lossy(&parts.concat()).into_owned()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // CRIU has answered, has not begun, or has stalled, so killing it cuts no useful work short.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Writes the library that is preloaded into CRIU, unless it is there, and returns its path.
fn install_shim() -> Result<PathBuf> {
    let path = Path::new(paths::WORK).join("libckpt_criu_shim.so");
    if !path.exists() {
        fs::write(&path, crate::embedded::CRIU_SHIM)?;
    }
    Ok(path)
}

/// The file for what CRIU prints before it has opened its log.
fn early_output_path() -> PathBuf {
    Path::new(paths::WORK).join("criu.out")
}
