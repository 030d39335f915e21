//! The launcher's standard streams and output files. Every call that may block is made on a queue of its own.

pub mod console;
pub mod input;
pub mod output;
pub mod output_files;
pub mod pattern;
pub mod redirected;
pub mod redirects;
pub mod write;
