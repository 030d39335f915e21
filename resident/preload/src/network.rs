//! Interposed calls on network.
