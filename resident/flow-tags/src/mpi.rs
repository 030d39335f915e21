//! Notes each thread's latest MPI call.
//!
//! Both `MPI_` and `PMPI_` names are served, since Fortran's bindings call either. Calls that only complete others,
//! such as `MPI_Wait`, are not, so what leaves during them counts for the call before. Nor are `MPI_Init` and the
//! other names by which programs ask whether they have MPI.

use crate::{hook::Frame, mpi_function::MpiFunction, symbols::c_string};
use ckpt_abi::flow::{Primitive, Tag};
use std::{
    cell::Cell,
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

/// An MPI call, as far as a tag describes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub primitive: Primitive,
    pub communicator: u8,
}

thread_local! {
    static OF_THIS_THREAD: Cell<Option<Call>> = const { Cell::new(None) };
}

/// The primitive and the communicator of the latest call of any thread's.
static OF_ANY_THREAD: AtomicU16 = AtomicU16::new(u16::from_be_bytes([Primitive::Other as u8, Tag::NO_COMMUNICATOR]));

/// Returns this thread's latest call. A thread that makes none, such as a progress thread, gets that of the process.
pub fn latest_call() -> Call {
    OF_THIS_THREAD.get().unwrap_or_else(|| {
        let [primitive, communicator] = OF_ANY_THREAD.load(Relaxed).to_be_bytes();
        Call { primitive: Primitive::from_number(primitive).unwrap_or(Primitive::Other), communicator }
    })
}

fn note_call(primitive: Primitive, communicator: u8) {
    OF_THIS_THREAD.set(Some(Call { primitive, communicator }));
    OF_ANY_THREAD.store(u16::from_be_bytes([primitive as u8, communicator]), Relaxed);
}

/// Notes a call whose communicator, if it has one, is the argument at `position`. Returns the real function.
fn intercept(function: &MpiFunction, call: Frame, primitive: Primitive, position: Option<usize>) -> usize {
    /// `MPI_COMM_WORLD` in the ABI of MPI 5.
    const STANDARD_WORLD: u32 = 0x101;
    let definition = function.definition_for(&call);
    // SAFETY: the MPI standard gives the function a communicator at that position.
    let handle = position.map(|position| unsafe { call.argument(position) });
    let communicator = match (handle, definition.to_fortran) {
        (None, _) => Tag::NO_COMMUNICATOR,
        // SAFETY: the program has passed this handle to the same library as a communicator.
        (Some(handle), Some(to_fortran)) => communicator_number(unsafe { to_fortran(handle) }),
        (Some(handle), None) if handle as u32 == STANDARD_WORLD => 0,
        // In MPICH, C and Fortran have the same handles.
        (Some(handle), None) => communicator_number(handle as u32),
    };
    note_call(primitive, communicator);
    definition.address
}

/// Open MPI's handles count from 0 for the world. MPICH's have their kind in the top two bits, and an index below.
fn communicator_number(fortran_handle: u32) -> u8 {
    const MPICH_PREDEFINED: u32 = 3;
    let index = fortran_handle & 0x03ff_ffff;
    let is_made_by_mpich = fortran_handle >> 31 == 1;
    let number = if is_made_by_mpich { index + MPICH_PREDEFINED } else { index };
    // Large numbers wrap round, but never to the world's or to that of no communicator.
    number.checked_sub(1).map_or(0, |others| (others % 254) as u8 + 1)
}

/// Exports one function under its `MPI_` and its `PMPI_` name. With the positions of its counts, also their `_c` forms.
macro_rules! mpi_function {
    ($primitive:ident, $position:expr, $name:ident, $counts:tt) => {
        mpi_function!(@forms $primitive, $position, concat!("MPI_", stringify!($name)), $counts);
        mpi_function!(@forms $primitive, $position, concat!("PMPI_", stringify!($name)), $counts);
    };
    (@forms $primitive:ident, $position:expr, $name:expr, []) => {
        mpi_function!(@export $primitive, $position, $name, None);
    };
    (@forms $primitive:ident, $position:expr, $name:expr, $counts:tt) => {
        mpi_function!(@export $primitive, $position, $name, None);
        mpi_function!(@export $primitive, $position, concat!($name, "_c"), Some((c_string(concat!($name, "\0")), &$counts)));
    };
    (@export $primitive:ident, $position:expr, $name:expr, $plain_form:expr) => {
        const _: () = {
            static FUNCTION: MpiFunction = MpiFunction::new(c_string(concat!($name, "\0")), $plain_form);
            extern "C" fn hook(call: Frame) -> usize {
                intercept(&FUNCTION, call, Primitive::$primitive, $position)
            }
            stand_in!($name, hook);
        };
    };
}

/// Each row has a primitive, the positions of the communicator and of the counts among the arguments, and the
/// functions. Those with arrays of counts list none, as their plain forms could not stand in for their `_c` forms.
macro_rules! mpi_functions {
    ($($primitive:ident, $position:expr, $counts:tt => $($name:ident),+;)+) => {
        $($(mpi_function!($primitive, $position, $name, $counts);)+)+
    };
}

mpi_functions! {
    Send, Some(5), [1] => Send, Bsend, Ssend, Rsend, Recv, Isend, Ibsend, Issend, Irsend, Irecv;
    Send, Some(7), [1] => Sendrecv_replace;
    Send, Some(10), [1, 6] => Sendrecv;
    Send, None, [1] => Mrecv, Imrecv;
    Send, None, [] => Start, Startall;
    Barrier, Some(0), [] => Barrier, Ibarrier;
    Bcast, Some(4), [1] => Bcast, Ibcast;
    Reduce, Some(6), [2] => Reduce, Ireduce;
    Allreduce, Some(5), [2] => Allreduce, Iallreduce;
    Gather, Some(7), [1, 4] => Gather, Igather;
    Gather, Some(8), [] => Gatherv, Igatherv;
    Allgather, Some(6), [1, 4] => Allgather, Iallgather;
    Allgather, Some(7), [] => Allgatherv, Iallgatherv;
    Scatter, Some(7), [1, 4] => Scatter, Iscatter;
    Scatter, Some(8), [] => Scatterv, Iscatterv;
    Alltoall, Some(6), [1, 4] => Alltoall, Ialltoall;
    Alltoall, Some(8), [] => Alltoallv, Ialltoallv, Alltoallw, Ialltoallw;
    ReduceScatter, Some(5), [2] => Reduce_scatter_block, Ireduce_scatter_block;
    ReduceScatter, Some(5), [] => Reduce_scatter, Ireduce_scatter;
    Scan, Some(5), [2] => Scan, Iscan, Exscan, Iexscan;
    Neighbor, Some(6), [1, 4] => Neighbor_allgather, Ineighbor_allgather, Neighbor_alltoall, Ineighbor_alltoall;
    Neighbor, Some(7), [] => Neighbor_allgatherv, Ineighbor_allgatherv;
    Neighbor, Some(8), [] => Neighbor_alltoallv, Ineighbor_alltoallv, Neighbor_alltoallw, Ineighbor_alltoallw;
    Rma, None, [1, 5] => Put, Get, Accumulate, Rput, Rget, Raccumulate;
    Rma, None, [1, 4, 8] => Get_accumulate, Rget_accumulate;
    Rma, None, [] => Fetch_and_op, Compare_and_swap, Win_fence, Win_post, Win_start, Win_lock, Win_lock_all;
    Other, Some(0), [] => Comm_dup, Comm_idup, Comm_split, Comm_split_type, Comm_create, Comm_create_group;
    Other, Some(0), [] => Comm_dup_with_info, Cart_create, Cart_sub, Graph_create, Dist_graph_create;
    Other, Some(0), [] => Dist_graph_create_adjacent, Intercomm_create, Intercomm_merge, File_open;
    Other, None, [2] => File_read_all, File_write_all, File_read_ordered, File_write_ordered;
    Other, None, [3] => File_read_at_all, File_write_at_all;
    Other, None, [] => File_close;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_world_has_number_0_in_either_library() {
        assert_eq!([0, 1, 3, 254, 255].map(communicator_number), [0, 1, 3, 254, 1]);
        assert_eq!([0x4400_0000, 0x4400_0001, 0x8400_0000, 0x8400_0002].map(communicator_number), [0, 1, 3, 5]);
    }

    #[test]
    fn a_thread_keeps_its_own_call_and_one_with_none_gets_the_latest() {
        let on_new_thread = |work: fn() -> Call| std::thread::spawn(work).join().unwrap().primitive;
        note_call(Primitive::Bcast, 0);
        on_new_thread(|| {
            note_call(Primitive::Scan, 0);
            latest_call()
        });
        assert_eq!(latest_call().primitive, Primitive::Bcast);
        assert_eq!(on_new_thread(latest_call), Primitive::Scan);
    }
}
