//! Driving CRIU.

pub mod image;
