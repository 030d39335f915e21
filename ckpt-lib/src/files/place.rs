//! Telling whether one path on two nodes is one file or two.

use anyhow::Result;
use nix::sys::statfs::fstatfs;
use serde::{Deserialize, Serialize};
use std::{
    fs::File,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    sync::LazyLock,
};

/// File systems that only the host which mounts them can see: ext4, XFS, Btrfs, F2FS, ZFS,
/// bcachefs, tmpfs, ramfs, hugetlbfs and overlayfs.
const LOCAL: [i64; 10] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0xca45_1a4e,
    libc::TMPFS_MAGIC,
    0x8584_58f6,
    0x9584_58f6,
    0x794c_7630,
];

/// Tells running kernels apart. Containers on one host share it, as they may share disks.
static KERNEL: LazyLock<u64> = LazyLock::new(|| {
    let id = crate::host::boot_id().unwrap_or_default().replace('-', "");
    u128::from_str_radix(&id, 16).unwrap_or_default() as u64
});

/// Where a file or folder lives, as one node sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The kernel and the device, unless the file system is a network's.
    pub disk: Option<(u64, u64)>,
    pub inode: u64,
}

impl Place {
    pub fn of(file: &File) -> Result<Self> {
        let status = file.metadata()?;
        let local = LOCAL.contains(&fstatfs(file)?.filesystem_type().0);
        Ok(Self { disk: local.then(|| (*KERNEL, status.dev())), inode: status.ino() })
    }

    pub fn of_folder(path: &Path) -> Result<Self> {
        Self::of(&File::options().read(true).custom_flags(libc::O_PATH).open(path)?)
    }

    /// For two sightings of the same path.
    pub fn is_same(&self, other: &Self) -> bool {
        match (self.disk, other.disk) {
            (Some(_), Some(_)) => self == other,
            // Device numbers differ from client to client, and with FUSE so do inode numbers.
            (None, None) => true,
            // A host may export its disk to the others.
            _ => self.inode == other.inode,
        }
    }
}
