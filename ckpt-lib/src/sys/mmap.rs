//! Anonymous memory that this process maps for itself, and memory of huge pages.

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use std::os::unix::fs::MetadataExt;
use std::{
    ffi::c_void,
    fs::File,
    num::NonZeroUsize,
    ptr::NonNull,
    sync::{Arc, LazyLock},
};

/// The bits that choose a size of huge pages, in the flags of both `mmap` and `memfd_create`.
pub fn huge_size_flag(page_bytes: u64) -> u32 {
    page_bytes.ilog2() << libc::MAP_HUGE_SHIFT
}

/// Creates an empty memfd of huge pages. That takes none from the host's pool.
pub fn create_huge_memfd(page_bytes: u64) -> nix::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_HUGETLB | MFdFlags::from_bits_retain(huge_size_flag(page_bytes));
    memfd_create("huge-pages", flags).map(File::from)
}

/// Returns the size of the pages, if `device` is one on which the kernel keeps nameless memory of huge pages.
pub fn huge_page_bytes(device: u64) -> Option<u64> {
    static DEVICES: LazyLock<[(Option<u64>, u64); 2]> = LazyLock::new(|| {
        let device_of = |page_bytes| Some(create_huge_memfd(page_bytes).ok()?.metadata().ok()?.dev());
        [2 << 20, 1 << 30].map(|page_bytes| (device_of(page_bytes), page_bytes))
    });
    DEVICES.iter().find(|(known, _)| *known == Some(device)).map(|&(_, page_bytes)| page_bytes)
}

pub fn can_install_guards() -> bool {
    const MADV_GUARD_INSTALL: i32 = 102;
    // SAFETY: the range is empty, so the kernel only checks the advice.
    unsafe { libc::madvise(std::ptr::null_mut(), 0, MADV_GUARD_INSTALL) == 0 }
}

/// The kind of mapping, in the flags of `mmap`, whose pages the kernel may drop.
pub const MAP_DROPPABLE: i32 = 8;

pub fn can_map_droppable() -> bool {
    Region::map(NonZeroUsize::MIN, MapFlags::from_bits_retain(MAP_DROPPABLE)).is_ok()
}

/// A mapping of anonymous memory, which is removed when this is dropped.
#[derive(Debug)]
struct Region {
    start: NonNull<c_void>,
    length: usize,
}

// SAFETY: a region gives no access to its memory by itself.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    fn map(length: NonZeroUsize, flags: MapFlags) -> nix::Result<Self> {
        // SAFETY: this is a new mapping, at an address that the kernel picks.
        let start = unsafe { mmap_anonymous(None, length, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, flags) }?;
        Ok(Self { start, length: length.get() })
    }

    /// No result depends on advice being taken, so a kernel may refuse it.
    fn advise(&self, advice: MmapAdvise) {
        // SAFETY: none of our advice unmaps the region, and it holds only plain bytes.
        let _ = unsafe { madvise(self.start, self.length, advice) };
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: no borrow of the memory outlives the region.
        let _ = unsafe { munmap(self.start, self.length) };
    }
}

/// A private mapping that takes no memory until it is touched. Children do not inherit it.
#[derive(Debug)]
pub struct AnonymousMapping(Arc<Region>);

impl AnonymousMapping {
    /// Maps `length` bytes, and asks for huge pages.
    pub fn new(length: NonZeroUsize) -> nix::Result<Self> {
        let region = Region::map(length, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE)?;
        region.advise(MmapAdvise::MADV_HUGEPAGE);
        region.advise(MmapAdvise::MADV_DONTFORK);
        Ok(Self(Arc::new(region)))
    }

    pub fn length(&self) -> usize {
        self.0.length
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long, and `self` keeps it and lends it only here.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.as_ptr().cast(), self.0.length) }
    }

    /// Lets the kernel take the pages whenever it needs them. Each must be written before it is read again.
    pub fn free_lazily(&mut self) {
        self.0.advise(MmapAdvise::MADV_FREE);
    }

    /// Returns a function by which any thread can free the pages at once, even while they are being read. They are
    /// zeros from then on, so whatever has been made of them must be thrown away.
    pub fn discarder(&self) -> impl FnOnce() + Send + use<> {
        let region = Arc::downgrade(&self.0);
        move || region.upgrade().iter().for_each(|region| region.advise(MmapAdvise::MADV_DONTNEED))
    }
}

/// The size of a [`Block`], which is that of a transparent huge page.
pub const BLOCK_BYTES: usize = 2 << 20;

/// A part of a mapping, which takes no memory until it is touched and gives that back when it is dropped.
#[derive(Debug)]
pub struct Block {
    region: Arc<Region>,
    offset: usize,
}

impl Block {
    /// Makes `count` blocks of one mapping, since a process may have only so many of those.
    ///
    /// Huge pages are not asked for. The kernel gives a freed page to the next process that wants one of the same size.
    pub fn map_many(count: usize, may_have_huge_pages: bool) -> nix::Result<Vec<Self>> {
        let length = NonZeroUsize::new((count + 1) * BLOCK_BYTES).expect("it is at least one block");
        let region = Arc::new(Region::map(length, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE)?);
        if !may_have_huge_pages {
            region.advise(MmapAdvise::MADV_NOHUGEPAGE);
        }
        region.advise(MmapAdvise::MADV_DONTFORK);
        let first = region.start.cast::<u8>().align_offset(BLOCK_BYTES);
        Ok((0..count).map(|index| Self { region: Arc::clone(&region), offset: first + index * BLOCK_BYTES }).collect())
    }

    /// Gets all its pages in one call, which is faster than a fault for each. Linux has this since 5.14.
    pub fn populate(&mut self) {
        // SAFETY: no byte changes.
        let _ = unsafe { madvise(NonNull::from(self.bytes()).cast(), BLOCK_BYTES, MmapAdvise::MADV_POPULATE_WRITE) };
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: these bytes lie in the region, which `self` keeps, and no other block has them.
        unsafe { std::slice::from_raw_parts_mut(self.region.start.as_ptr().cast::<u8>().add(self.offset), BLOCK_BYTES) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: no borrow of the bytes outlives the block.
        let _ = unsafe { madvise(NonNull::from(self.bytes()).cast(), BLOCK_BYTES, MmapAdvise::MADV_DONTNEED) };
    }
}
