//! The library that `--flow-tags` preloads into ranks. It marks MPI's TCP traffic with the call that it serves.
//!
//! [`mpi`] notes each thread's latest MPI call. [`sockets`] finds the connections that the MPI library makes, and has
//! [`rank`] bring a connection's tag up to date before each write to it. No failure in here reaches the program.

#[macro_use]
mod hook;

mod connection;
mod introduction;
mod marker;
mod mpi;
mod mpi_function;
mod rank;
mod sockets;
mod symbols;
mod sys;
