//! Interposed calls on files.
