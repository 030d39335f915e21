//! The `ckpt` binary.
#![allow(dead_code, unused)]

mod binding;
mod control;
mod hub;
mod job;
mod launcher;
mod mpi;
mod proxy;
mod settings;

fn main() {}
