//! What the frozen job has open and mapped, from `/proc`.

use super::lock::Lock;
use crate::{freeze::Frozen, process};
use anyhow::{Context, Result};
use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ffi::OsStr,
    fs::{self, File, Metadata},
    ops::Range,
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
};

/// A descriptor of anything that has, or had, a path. A process's program counts as one.
#[derive(Debug)]
pub struct Open {
    pub pid: i32,
    /// `None` for the program.
    pub fd: Option<i32>,
    pub path: PathBuf,
    /// Whether `path` still leads to it.
    pub named: bool,
    pub status: Metadata,
    pub flags: i32,
    pub position: u64,
    pub mount: u32,
    pub locks: Vec<Lock>,
}

impl Open {
    pub fn is_writable(&self) -> bool {
        self.flags & libc::O_ACCMODE != libc::O_RDONLY
    }

    /// Opens the same file afresh, named or not.
    pub fn reopen(&self) -> Result<File> {
        super::contents::open(&proc_link(self.pid, self.fd))
            .with_context(|| format!("cannot read {}", self.path.display()))
    }
}

/// A mapping of a file or of shared memory.
#[derive(Debug)]
pub struct Mapping {
    pub pid: i32,
    pub addresses: Range<u64>,
    pub protection: i32,
    pub shared: bool,
    /// Whether it can change the file, now or after an `mprotect`.
    pub writable: bool,
    pub offset: u64,
    pub device: u64,
    pub inode: u64,
    pub path: PathBuf,
    /// Whether `path` still leads to it.
    pub named: bool,
}

impl Mapping {
    pub fn length(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    pub fn path_starts_with(&self, text: &str) -> bool {
        self.path.as_os_str().as_bytes().starts_with(text.as_bytes())
    }

    /// `None` for anonymous private memory and the kernel's own.
    fn new(pid: i32, line: process::Mapping) -> Option<Self> {
        let rights =
            [(line.readable, libc::PROT_READ), (line.writable, libc::PROT_WRITE), (line.executable, libc::PROT_EXEC)];
        (line.name.starts_with(b"/") || line.name.starts_with(b"[anon_shmem:")).then(|| Self {
            pid,
            addresses: line.range,
            protection: rights.iter().filter(|(has, _)| *has).map(|(_, bit)| bit).sum(),
            shared: line.shared,
            writable: line.shared && line.writable,
            offset: line.offset,
            device: line.device,
            inode: line.inode,
            path: OsStr::from_bytes(&line.name).into(),
            named: false,
        })
    }
}

#[derive(Debug, Default)]
pub struct Survey {
    pub open: Vec<Open>,
    pub mappings: Vec<Mapping>,
    /// Working folders, and those of named sockets.
    pub folders: BTreeSet<PathBuf>,
    /// Every `TMPDIR` that a process was started with.
    pub temporary: BTreeSet<PathBuf>,
}

impl Survey {
    pub fn take(job: &Frozen) -> Result<Self> {
        let mut surveyor = Surveyor::default();
        for pid in job.pids() {
            surveyor.visit(pid).with_context(|| format!("cannot list the files of {}", job.describe(pid)))?;
        }
        surveyor.find_socket_folders()?;
        Ok(surveyor.survey)
    }
}

#[derive(Default)]
struct Surveyor {
    survey: Survey,
    /// Ranks map the same libraries, and a look-up may cross the network.
    inodes: HashMap<PathBuf, Option<u64>>,
    sockets: HashSet<Vec<u8>>,
}

impl Surveyor {
    fn visit(&mut self, pid: i32) -> Result<()> {
        self.add_open(pid, None)?;
        for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
            self.add_open(pid, Some(entry?.file_name().to_string_lossy().parse()?))?;
        }
        for mapping in process::mappings(pid)?.into_iter().filter_map(|line| Mapping::new(pid, line)) {
            self.add_mapping(mapping)?;
        }
        let working = fs::read_link(format!("/proc/{pid}/cwd"))?;
        self.survey.folders.insert(working);
        let environment = fs::read(format!("/proc/{pid}/environ"))?;
        let temporary = environment.split(|&byte| byte == 0).filter_map(|setting| setting.strip_prefix(b"TMPDIR="));
        self.survey.temporary.extend(temporary.map(|folder| OsStr::from_bytes(folder).into()));
        Ok(())
    }

    fn add_open(&mut self, pid: i32, fd: Option<i32>) -> Result<()> {
        let link = proc_link(pid, fd);
        let path = fs::read_link(&link)?;
        if let Some(inode) =
            path.as_os_str().as_bytes().strip_prefix(b"socket:[").and_then(|rest| rest.strip_suffix(b"]"))
        {
            self.sockets.insert(inode.to_vec());
        }
        if !path.is_absolute() || path.starts_with("/proc") {
            return Ok(());
        }
        let info = match fd {
            Some(fd) => fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}"))?,
            None => {
                let program = nix::fcntl::open(
                    &link,
                    nix::fcntl::OFlag::O_PATH | nix::fcntl::OFlag::O_CLOEXEC,
                    nix::sys::stat::Mode::empty(),
                )?;
                fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_raw_fd()))?
            }
        };
        let field =
            |name| info.lines().find_map(|line| line.strip_prefix(name)).map(str::trim).context("unknown fdinfo");
        let status = fs::metadata(&link).with_context(|| path.display().to_string())?;
        let named = self.leads_to(&path, status.ino());
        self.survey.open.push(Open {
            pid,
            fd,
            path,
            named,
            status,
            flags: i32::from_str_radix(field("flags:")?, 8)?,
            position: field("pos:")?.parse().unwrap_or_default(),
            mount: field("mnt_id:")?.parse()?,
            locks: info.lines().filter_map(Lock::parse).collect(),
        });
        Ok(())
    }

    fn add_mapping(&mut self, mut mapping: Mapping) -> Result<()> {
        let link =
            || format!("/proc/{}/map_files/{:x}-{:x}", mapping.pid, mapping.addresses.start, mapping.addresses.end);
        // Following such a link needs privilege. Reading it does not, and its mode is the file's access mode.
        if mapping.shared && !mapping.writable {
            mapping.writable = fs::symlink_metadata(link())?.mode() & libc::S_IWUSR != 0;
        }
        if mapping.path.as_os_str().as_bytes().contains(&b'\\') {
            mapping.path = fs::read_link(link())?;
        }
        mapping.named = self.leads_to(&mapping.path, mapping.inode);
        self.survey.mappings.push(mapping);
        Ok(())
    }

    /// Devices are not compared: on Btrfs `stat` and `/proc` disagree about them.
    fn leads_to(&mut self, path: &Path, inode: u64) -> bool {
        let look_up = || fs::symlink_metadata(path).ok().map(|status| status.ino());
        !is_nfs_remnant(path) && *self.inodes.entry(path.to_owned()).or_insert_with(look_up) == Some(inode)
    }

    fn find_socket_folders(&mut self) -> Result<()> {
        if self.sockets.is_empty() {
            return Ok(());
        }
        for line in fs::read("/proc/self/net/unix")?.split(|&byte| byte == b'\n') {
            let Some(slash) = line.iter().position(|&byte| byte == b'/') else { continue };
            let inode = line[..slash].trim_ascii_end().rsplit(|&byte| byte == b' ').next();
            if inode.is_some_and(|inode| self.sockets.contains(inode)) {
                self.survey.folders.extend(Path::new(OsStr::from_bytes(&line[slash..])).parent().map(Path::to_owned));
            }
        }
        Ok(())
    }
}

fn proc_link(pid: i32, fd: Option<i32>) -> PathBuf {
    fd.map_or_else(|| format!("/proc/{pid}/exe"), |fd| format!("/proc/{pid}/fd/{fd}")).into()
}

/// Whether the file's only link is the one that NFS keeps while it is open.
pub fn is_nfs_remnant(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.len() == 28 && name.as_bytes().starts_with(b".nfs"))
}

/// `path` as it was before the file was unlinked.
pub fn former(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    Path::new(OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)))
}
