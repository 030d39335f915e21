//! `--flow-tags`, which lives in the programs' variables from the launch on.

use ckpt_abi::{
    flow::VARIABLE,
    message::{Program, World},
};

/// Notes in `program` what the option says. The variable does not count if it comes from anywhere else.
pub fn apply(option: Option<bool>, program: &mut Program) {
    program.env.retain(|(name, _)| name != VARIABLE);
    if option == Some(true) {
        program.env.push((VARIABLE.into(), "1".into()));
    }
}

/// Whether the job was launched with `--flow-tags`.
pub fn are_on(world: &World) -> bool {
    world.programs.iter().any(|program| program.variable(VARIABLE).is_some())
}
