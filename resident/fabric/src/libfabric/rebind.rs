//! Changes which functions a loaded library calls, by rewriting its global offset table.
//!
//! `RTLD_DEEPBIND` would do some of this, but would also part the library from an allocator that the program brings.

use libc::{Elf64_Phdr, Elf64_Sym, c_int, c_void, dl_phdr_info};
use std::{ffi::CStr, slice};

const PAGE_BYTES: usize = 4096;
/// The tags of the dynamic section, and the kinds of relocation that give a function's address, from `elf.h`.
const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;
const R_X86_64_GLOB_DAT: u32 = 6;
const R_X86_64_JUMP_SLOT: u32 = 7;

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

/// A loaded library.
struct Object {
    name: &'static CStr,
    base: usize,
    segments: &'static [Elf64_Phdr],
}

/// In each library whose path `is_chosen`, sends the calls of a function to the address that `replacement` gives.
///
/// # Safety
/// Each replacement must have the signature of the function that it replaces.
pub unsafe fn rebind(is_chosen: impl Fn(&[u8]) -> bool, replacement: impl Fn(&CStr) -> Option<usize>) {
    for object in chosen_objects(&is_chosen) {
        object.protect_relocated(libc::PROT_READ | libc::PROT_WRITE);
        for (name, slot) in object.imports() {
            if let Some(address) = replacement(name) {
                // SAFETY: the slot is the table's entry for that function, and writable now.
                unsafe { slot.write(address) };
            }
        }
        object.protect_relocated(libc::PROT_READ);
    }
}

fn chosen_objects(is_chosen: &dyn Fn(&[u8]) -> bool) -> Vec<Object> {
    unsafe extern "C" fn push(info: *mut dl_phdr_info, _size: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and `all` is the vector below.
        unsafe {
            let info = &*info;
            let segments = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let object = Object { name: CStr::from_ptr(info.dlpi_name), base: info.dlpi_addr as usize, segments };
            (*all.cast::<Vec<Object>>()).push(object);
        }
        0
    }
    let mut all: Vec<Object> = Vec::new();
    // SAFETY: `push` is done with `all` when this returns.
    unsafe { libc::dl_iterate_phdr(Some(push), (&raw mut all).cast()) };
    all.retain(|object| is_chosen(object.name.to_bytes()));
    all
}

impl Object {
    fn segment(&self, kind: u32) -> Option<std::ops::Range<usize>> {
        let segment = self.segments.iter().find(|segment| segment.p_type == kind)?;
        let start = self.base + segment.p_vaddr as usize;
        Some(start..start + segment.p_memsz as usize)
    }

    /// Sets the protection of the pages that the loader has made read-only after relocating them.
    fn protect_relocated(&self, protection: c_int) {
        let Some(range) = self.segment(libc::PT_GNU_RELRO) else { return };
        let [start, end] = [range.start, range.end].map(|address| address - address % PAGE_BYTES);
        // SAFETY: these are just the pages that the loader has protected.
        unsafe { libc::mprotect(start as *mut c_void, end - start, protection) };
    }

    /// The loader has made the addresses in the dynamic section absolute. A missing tag gives 0.
    fn dynamic(&self, tag: i64) -> usize {
        let Some(range) = self.segment(libc::PT_DYNAMIC) else { return 0 };
        // SAFETY: the segment is an array of these.
        let entries =
            unsafe { slice::from_raw_parts(range.start as *const Dynamic, range.len() / size_of::<Dynamic>()) };
        entries.iter().take_while(|entry| entry.tag != 0).find(|entry| entry.tag == tag).map_or(0, |entry| entry.value)
    }

    fn relocations(&self, table: i64, size: i64) -> &[Relocation] {
        match self.dynamic(size) / size_of::<Relocation>() {
            0 => &[],
            // SAFETY: the table has that many.
            count => unsafe { slice::from_raw_parts(self.dynamic(table) as *const Relocation, count) },
        }
    }

    /// The name and the table's entry of each symbol that the library looks up.
    fn imports(&self) -> impl Iterator<Item = (&CStr, *mut usize)> {
        let symbols = self.dynamic(DT_SYMTAB) as *const Elf64_Sym;
        let names = self.dynamic(DT_STRTAB);
        let all = self.relocations(DT_JMPREL, DT_PLTRELSZ).iter().chain(self.relocations(DT_RELA, DT_RELASZ));
        all.filter(|relocation| matches!(relocation.kind, R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT)).map(
            move |relocation| {
                // SAFETY: a relocation names a symbol of the table, and that a string of the other.
                let name = unsafe {
                    CStr::from_ptr((names + (*symbols.add(relocation.symbol as usize)).st_name as usize) as _)
                };
                (name, (self.base + relocation.offset) as *mut usize)
            },
        )
    }
}
