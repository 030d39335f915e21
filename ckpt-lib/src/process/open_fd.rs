//! The descriptors of a process, as `/proc` shows them.

use crate::sys;
use anyhow::{Context, Result};
use ckpt_format::tcp::Descriptor;
use nix::fcntl::{FcntlArg, fcntl};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::PathBuf;

/// One descriptor of one process.
#[derive(Clone, Debug)]
pub struct OpenFd {
    pub pid: i32,
    pub fd: i32,
    /// A path, or a text such as `socket:[123]` or `anon_inode:inotify`.
    pub target: PathBuf,
}

/// Lists the descriptors of `pid`. Those that it closes meanwhile are left out.
pub fn open_fds(pid: i32) -> io::Result<Vec<OpenFd>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let entry = entry?;
        let Some(fd) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        match fs::read_link(entry.path()) {
            Ok(target) => found.push(OpenFd { pid, fd, target }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}

/// Puts together the descriptors that share an open file description.
pub fn group_by_description<'a>(fds: impl IntoIterator<Item = &'a OpenFd>) -> Result<Vec<Vec<&'a OpenFd>>> {
    let mut groups: Vec<Vec<&OpenFd>> = Vec::new();
    'fds: for open in fds {
        for group in groups.iter_mut().filter(|group| group[0].target == open.target) {
            if sys::fs::is_same_open_file((open.pid, open.fd), (group[0].pid, group[0].fd)).context("kcmp failed")? {
                group.push(open);
                continue 'fds;
            }
        }
        groups.push(vec![open]);
    }
    Ok(groups)
}

/// The name by which CRIU's `external` option knows a file.
pub fn criu_file_name(mount_id: u64, inode: u64) -> String {
    format!("file[{mount_id:x}:{inode:x}]")
}

impl OpenFd {
    pub fn descriptor(&self) -> Descriptor {
        Descriptor { pid: self.pid, fd: self.fd }
    }

    /// The link in `/proc` that leads to the file, whether or not that has a name.
    pub fn link(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", self.pid, self.fd).into()
    }

    /// On NFS this writes the file's dirty pages out.
    pub fn metadata(&self) -> io::Result<Metadata> {
        fs::metadata(self.link())
    }

    pub fn info(&self) -> io::Result<FdInfo> {
        FdInfo::read(self.pid, self.fd)
    }

    /// The kind of a file that has only an anonymous inode, such as `eventfd` or `inotify`.
    pub fn anonymous_kind(&self) -> Option<&str> {
        Some(self.target.to_str()?.strip_prefix("anon_inode:")?.trim_matches(['[', ']']))
    }

    pub fn socket_inode(&self) -> Option<u64> {
        self.target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    }

    /// The kernel's name for a socket's protocol, such as `TCPv6` or `UNIX-STREAM`.
    pub fn socket_protocol(&self) -> io::Result<String> {
        sys::fs::socket_protocol(&self.link())
    }

    /// Compares bytes, where `Path::starts_with` would compare whole components.
    pub fn target_starts_with(&self, text: &str) -> bool {
        self.target.as_os_str().as_bytes().starts_with(text.as_bytes())
    }

    /// Whether it is a memfd that can still be given seals.
    pub fn is_sealable_memfd(&self) -> io::Result<bool> {
        let is_open_to_seals = |seals| seals & libc::F_SEAL_SEAL == 0;
        Ok(self.target_starts_with("/memfd:")
            && fcntl(fs::File::open(self.link())?, FcntlArg::F_GET_SEALS).is_ok_and(is_open_to_seals))
    }

    pub fn is_unlinked(&self) -> bool {
        self.target.as_os_str().as_bytes().ends_with(b" (deleted)")
    }

    pub fn criu_name(&self) -> Result<String> {
        Ok(criu_file_name(self.info()?.number("mnt_id:", 10)?, self.metadata()?.ino()))
    }
}

/// The text of `/proc/PID/fdinfo/FD`.
pub struct FdInfo(String);

impl FdInfo {
    pub fn read(pid: i32, fd: i32) -> io::Result<Self> {
        fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).map(Self)
    }

    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.0.lines()
    }

    /// The rest of each line that starts with `name`.
    pub fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.lines().filter_map(move |line| line.strip_prefix(name)).map(str::trim)
    }

    pub fn value<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        self.values(name).next().with_context(|| format!("fdinfo has no {name}"))
    }

    pub fn number(&self, name: &str, radix: u32) -> Result<u64> {
        Ok(u64::from_str_radix(self.value(name)?, radix)?)
    }
}
