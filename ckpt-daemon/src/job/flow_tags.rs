//! `--flow-tags`, which lives in the programs' variables from the launch on.

use ckpt_abi::{
    flow::VARIABLE,
    message::{Program, World},
};

/// Marks `program` as one whose traffic is tagged.
pub fn apply(program: &mut Program) {
    program.env.push((VARIABLE.into(), "1".into()));
}

/// Whether the job was launched with `--flow-tags`.
pub fn are_on(world: &World) -> bool {
    world.programs.iter().any(|program| program.variable(VARIABLE).is_some())
}
