//! The record of the paths that the job has opened for writing.
