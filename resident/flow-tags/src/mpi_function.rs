//! Finds the function that an intercepted MPI call would have reached.

use crate::{hook::Frame, symbols};
use std::{
    collections::BTreeMap,
    ffi::CStr,
    sync::{Mutex, OnceLock, PoisonError},
};

/// One of the names that this library exports.
pub struct MpiFunction {
    name: &'static CStr,
    /// For a function with large counts: its plain form, and the positions of the counts among the arguments.
    ///
    /// A program may take our export for proof that its library has the function. The plain form then serves, since
    /// a count has the same place in either.
    plain_form: Option<(&'static CStr, &'static [usize])>,
    /// What the program's global libraries define.
    global: OnceLock<Option<Definition>>,
    /// Otherwise the definition depends on the caller, as each module of an interpreter has its own libraries.
    by_caller: Mutex<BTreeMap<usize, Definition>>,
}

#[derive(Clone, Copy)]
pub struct Definition {
    pub address: usize,
    /// The same library's `MPI_Comm_c2f`, if that is a function there.
    pub to_fortran: Option<unsafe extern "C" fn(usize) -> u32>,
    /// The positions of the counts that must fit an `int`.
    small_counts: &'static [usize],
}

impl MpiFunction {
    pub const fn new(name: &'static CStr, plain_form: Option<(&'static CStr, &'static [usize])>) -> Self {
        Self { name, plain_form, global: OnceLock::new(), by_caller: Mutex::new(BTreeMap::new()) }
    }

    /// Ends the process if no library can serve the call.
    pub fn definition_for(&self, call: &Frame) -> Definition {
        // No lock is held during a search, which takes the loader's.
        let global = self.global.get().copied().unwrap_or_else(|| {
            let found = self.search(symbols::find_next);
            *self.global.get_or_init(|| found)
        });
        // SAFETY: the MPI standard gives the function a count at that position.
        let fits = |&position: &usize| i32::try_from(unsafe { call.argument(position) } as i64).is_ok();
        let definition = global.or_else(|| self.private_definition(call.caller()));
        definition.filter(|definition| definition.small_counts.iter().all(fits)).unwrap_or_else(|| {
            eprintln!(
                "ckpt: the program calls {:?}, which its MPI library lacks; run it without --flow-tags",
                self.name
            );
            std::process::abort()
        })
    }

    fn private_definition(&self, caller: usize) -> Option<Definition> {
        let known = || self.by_caller.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&definition) = known().get(&caller) {
            return Some(definition);
        }
        let beside_caller = self.search(|name| symbols::find_beside(caller, name));
        // After a tail call, the return address is not in the library that has called.
        let definition = beside_caller.or_else(|| self.search(symbols::find_anywhere))?;
        known().insert(caller, definition);
        Some(definition)
    }

    fn search(&self, find: impl Fn(&CStr) -> Option<usize>) -> Option<Definition> {
        let mut forms = [(self.name, &[][..])].into_iter().chain(self.plain_form);
        let (address, small_counts) = forms.find_map(|(name, counts)| Some((find(name)?, counts)))?;
        let to_fortran = symbols::find_beside(address, c"PMPI_Comm_c2f").unwrap_or(0);
        // SAFETY: the function takes a handle and returns an integer, and 0 stands for `None`.
        let to_fortran =
            unsafe { std::mem::transmute::<usize, Option<unsafe extern "C" fn(usize) -> u32>>(to_fortran) };
        Some(Definition { address, to_fortran, small_counts })
    }
}
