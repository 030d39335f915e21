//! Finds out a program's MPI library from its file, without running it.

use ckpt_abi::{
    message::{Mpi, Program},
    search,
};
use elf::{ElfStream, endian::AnyEndian};
use nix::unistd::{AccessFlags, access};
use std::{
    ffi::OsStr,
    fs::File,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// The loader that lists a program's libraries. It is the system's and not the one that the program names, because
/// listing must run nothing of the program's.
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

/// The MPI library that a program is linked with.
#[derive(Debug, Default, PartialEq)]
pub struct Library {
    pub mpi: Mpi,
    /// The libpmix that its Open MPI uses, or the likeliest place for one.
    pub pmix: Option<PathBuf>,
}

/// Looks at a program's file. The library is `Unknown` for a script, an interpreter, or a program that only other
/// hosts have.
pub fn library_of(program: &Program) -> Library {
    let Some(path) = locate(program) else { return Library::default() };
    let Ok(file) = File::open(&path) else { return Library::default() };
    let Ok(mut elf) = ElfStream::<AnyEndian, _>::open_stream(file) else { return Library::default() };
    if elf.segments().iter().any(|segment| segment.p_type == elf::abi::PT_INTERP) {
        let linked = from_listing(&list_libraries(&path, program));
        if linked.mpi != Mpi::Unknown {
            return linked;
        }
    }
    Library { mpi: linked_statically(&mut elf).unwrap_or_default(), pmix: None }
}

/// Whether the program's own file calls `MPI_Comm_spawn`, from C or Fortran.
pub fn may_spawn(program: &Program) -> bool {
    let calls_it = || {
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(locate(program)?).ok()?).ok()?;
        let (symbols, names) = elf.dynamic_symbol_table().ok()??;
        let mut called = symbols.iter().filter_map(|symbol| names.get(symbol.st_name as usize).ok());
        Some(called.any(|name| name.starts_with("MPI_Comm_spawn") || name.starts_with("mpi_comm_spawn")))
    };
    calls_it().unwrap_or(false)
}

fn locate(program: &Program) -> Option<PathBuf> {
    let name = program.argv.first()?;
    let wdir = Path::new(&program.wdir);
    let mut files = search::candidates(name, wdir, program.variable("PATH")).into_iter();
    files.find(|file| file.is_file() && access(file, AccessFlags::X_OK).is_ok())
}

fn list_libraries(path: &Path, program: &Program) -> Vec<u8> {
    let mut loader = Command::new(LOADER);
    // The real path is given, because through a link `$ORIGIN` would be the link's folder.
    loader.arg("--list").arg(path.canonicalize().unwrap_or_else(|_| path.into()));
    loader.current_dir(&program.wdir).env_clear().stdin(Stdio::null());
    loader.envs(program.variable("LD_LIBRARY_PATH").map(|folders| ("LD_LIBRARY_PATH", folders)));
    loader.output().map(|output| output.stdout).unwrap_or_default()
}

/// Reads the loader's listing, which has lines such as `\tlibmpi.so.40 => /usr/lib/libmpi.so.40 (0x00007f00)`.
fn from_listing(listing: &[u8]) -> Library {
    let path_of = |prefix: &str| {
        listing.split(|&byte| byte == b'\n').find_map(|line| {
            let line = line.trim_ascii().strip_prefix(prefix.as_bytes())?;
            let start = line.windows(4).position(|arrow| arrow == b" => ")? + 4;
            let end = line.windows(4).rposition(|address| address == b" (0x")?;
            Some(PathBuf::from(OsStr::from_bytes(line.get(start..end)?)))
        })
    };
    if let Some(opal) = path_of("libopen-pal") {
        let pmix = path_of("libpmix.").unwrap_or_else(|| opal.with_file_name("libpmix.so.2"));
        return Library { mpi: Mpi::OpenMpi, pmix: Some(pmix) };
    }
    // Version 12 is the interface that MPICH shares with Intel MPI and MVAPICH.
    let mpich = ["libmpich.", "libmpi.so.12"].into_iter().any(|name| path_of(name).is_some());
    Library { mpi: if mpich { Mpi::Mpich } else { Mpi::Unknown }, pmix: None }
}

/// Looks in the program's own symbol table for a function that only one of the libraries has.
fn linked_statically(elf: &mut ElfStream<AnyEndian, File>) -> Option<Mpi> {
    let (symbols, names) = elf.symbol_table().ok()??;
    symbols.iter().find_map(|symbol| match names.get(symbol.st_name as usize).ok()? {
        "ompi_mpi_init" => Some(Mpi::OpenMpi),
        "MPIR_Err_create_code" => Some(Mpi::Mpich),
        _ => None,
    })
}
