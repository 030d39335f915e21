//! Notes each thread's latest MPI call.
//!
//! Both `MPI_` and `PMPI_` names are served, since Fortran's bindings call either. Calls that only complete others,
//! such as `MPI_Wait`, are not, so what leaves during them counts for the call before. Nor are `MPI_Init` and the
//! other names by which programs ask whether they have MPI.

use crate::symbols;
use ckpt_abi::flow::{Primitive, Tag};
use std::{
    cell::Cell,
    ffi::c_void,
    sync::{
        OnceLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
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

fn note_call(primitive: Primitive, handle: Option<usize>) {
    let communicator = handle.map_or(Tag::NO_COMMUNICATOR, |handle| communicator_number(fortran_handle(handle)));
    OF_THIS_THREAD.set(Some(Call { primitive, communicator }));
    OF_ANY_THREAD.store(u16::from_be_bytes([primitive as u8, communicator]), Relaxed);
}

/// Does as `MPI_Comm_c2f`. Where that is no function, as in MPICH, C and Fortran have the same handles.
fn fortran_handle(handle: usize) -> u32 {
    type Convert = unsafe extern "C" fn(usize) -> u32;
    static CONVERT: OnceLock<Option<Convert>> = OnceLock::new();
    // SAFETY: the function takes a handle and returns an integer.
    let as_function = |address| unsafe { std::mem::transmute::<*mut c_void, Convert>(address) };
    match CONVERT.get_or_init(|| symbols::find(c"PMPI_Comm_c2f").map(as_function)) {
        // SAFETY: the program has passed this handle as a communicator.
        Some(convert) => unsafe { convert(handle) },
        None => handle as u32,
    }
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

/// Each row has a primitive, the position of the communicator among the arguments, and the functions. A `+` adds the
/// form for large counts.
macro_rules! mpi_functions {
    ($($primitive:ident, $position:expr => $($name:ident $(+ $large:ident)?),+;)+) => {$(
        const _: () = {
            fn before(frame: &crate::hook::Frame) {
                let position: Option<usize> = $position;
                // SAFETY: the MPI standard gives each function of the row a communicator there.
                note_call(Primitive::$primitive, position.map(|position| unsafe { frame.argument(position) }));
            }
            $(
                let _ = stand_in!(concat!("MPI_", stringify!($name)), before);
                let _ = stand_in!(concat!("PMPI_", stringify!($name)), before);
                $(
                    let _ = stand_in!(concat!("MPI_", stringify!($name), "_", stringify!($large)), before);
                    let _ = stand_in!(concat!("PMPI_", stringify!($name), "_", stringify!($large)), before);
                )?
            )+
        };
    )+};
}

mpi_functions! {
    Send, Some(5) => Send+c, Bsend+c, Ssend+c, Rsend+c, Recv+c, Isend+c, Ibsend+c, Issend+c, Irsend+c, Irecv+c;
    Send, Some(7) => Sendrecv_replace+c;
    Send, Some(10) => Sendrecv+c;
    Send, None => Mrecv+c, Imrecv+c, Start, Startall;
    Barrier, Some(0) => Barrier, Ibarrier;
    Bcast, Some(4) => Bcast+c, Ibcast+c;
    Reduce, Some(6) => Reduce+c, Ireduce+c;
    Allreduce, Some(5) => Allreduce+c, Iallreduce+c;
    Gather, Some(7) => Gather+c, Igather+c;
    Gather, Some(8) => Gatherv+c, Igatherv+c;
    Allgather, Some(6) => Allgather+c, Iallgather+c;
    Allgather, Some(7) => Allgatherv+c, Iallgatherv+c;
    Scatter, Some(7) => Scatter+c, Iscatter+c;
    Scatter, Some(8) => Scatterv+c, Iscatterv+c;
    Alltoall, Some(6) => Alltoall+c, Ialltoall+c;
    Alltoall, Some(8) => Alltoallv+c, Ialltoallv+c, Alltoallw+c, Ialltoallw+c;
    ReduceScatter, Some(5) => Reduce_scatter+c, Ireduce_scatter+c, Reduce_scatter_block+c, Ireduce_scatter_block+c;
    Scan, Some(5) => Scan+c, Iscan+c, Exscan+c, Iexscan+c;
    Neighbor, Some(6) => Neighbor_allgather+c, Ineighbor_allgather+c, Neighbor_alltoall+c, Ineighbor_alltoall+c;
    Neighbor, Some(7) => Neighbor_allgatherv+c, Ineighbor_allgatherv+c;
    Neighbor, Some(8) => Neighbor_alltoallv+c, Ineighbor_alltoallv+c, Neighbor_alltoallw+c, Ineighbor_alltoallw+c;
    Rma, None => Put+c, Get+c, Accumulate+c, Get_accumulate+c, Rput+c, Rget+c, Raccumulate+c, Rget_accumulate+c;
    Rma, None => Fetch_and_op, Compare_and_swap, Win_fence, Win_post, Win_start, Win_lock, Win_lock_all;
    Other, Some(0) => Comm_dup, Comm_idup, Comm_split, Comm_split_type, Comm_create, Comm_create_group, Cart_create;
    Other, Some(0) => File_open;
    Other, None => File_close, File_read_all+c, File_read_at_all+c, File_write_all+c, File_write_at_all+c;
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
        note_call(Primitive::Bcast, None);
        on_new_thread(|| {
            note_call(Primitive::Scan, None);
            latest_call()
        });
        assert_eq!(latest_call().primitive, Primitive::Bcast);
        assert_eq!(on_new_thread(latest_call), Primitive::Scan);
    }
}
