//! Which host each saved node goes to.
