//! The real libfabric.

#[allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod bindings;
mod credentials;
pub mod devices;
pub mod flags;
mod library;
pub mod loader;
mod open;
mod provider;
mod rebind;

pub use open::Purpose;
pub use provider::RealEndpoint;

/// Calls a method of a libfabric object, as the inline functions of its headers do: `call!(ep.tagged.send(...))`.
macro_rules! call {
    ($object:ident.$table:ident.$method:ident($($argument:expr),*)) => {
        (*(*$object).$table).$method.unwrap_unchecked()($object.cast(), $($argument),*)
    };
}
use call;
