//! Which checkpoint a restart uses.
