//! Holding the job still.
//!
//! SIGSTOP will not do: anybody's SIGCONT ends it, and parents are told of it. Ptrace will not do
//! alone, because CRIU must be the tracer. So each thread is *parked*: we keep its registers and
//! signal mask, block every signal, and point it at a `syscall` instruction with `pause` loaded.
//! It stays so through any signal, a failed dump and a restore, until we give its registers back.

mod backoff;
mod caller;
mod freezer;
mod frozen;
mod handover;
mod injector;
mod interrupted;
mod stop;
mod tracee;
mod transfer;

pub(crate) use caller::Caller;
pub use freezer::Freezer;
pub use frozen::Frozen;
pub(crate) use injector::{Injector, NO_FD, inject_syscall};
