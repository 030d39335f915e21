//! The job root: the parent of one node's ranks, and the top of the tree that CRIU saves.
//!
//! It starts the ranks, reaps them, carries their standard streams, and is their PMI and PMIx
//! server. It is inside the image, so all that it knows comes back with the ranks at a restart. Its
//! only tie to the outside is the link to the proxy, which is empty whenever an image is taken.
//!
//! With an argument it is a *step root*, which does the same for one step, and whose link leads to that step's client.

#![deny(unsafe_code)]

mod action;
mod calls;
mod channel;
mod descendants;
mod environment;
mod event_loop;
mod input;
mod link;
mod output;
mod pmi;
mod pmix;
mod rank;
mod spawns;
mod steps;
#[allow(unsafe_code)]
mod sys;

use ckpt_abi::{
    frame,
    message::{FromRoot, ToRoot},
    step,
};
use event_loop::JobRoot;
use link::Link;
use std::{
    env, fs, io, panic,
    process::{self, ExitCode},
};

fn main() -> ExitCode {
    // The proxy reports what the job root wrote to stderr. A panic on one of libpmix's threads ends the process too.
    panic::set_hook(Box::new(|panic| {
        eprintln!("the job root failed: it {panic}");
        process::abort();
    }));
    let outcome = serve();
    descendants::kill_all();
    match outcome {
        Err(error) if !link::has_closed(&error) => {
            eprintln!("the job root failed: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Serves the node's ranks. It returns only with an error, and the usual one is that the link has closed.
fn serve() -> io::Result<()> {
    let child_exits = descendants::become_subreaper()?;
    let mut link = Link::inherit()?;
    link.send(&FromRoot::Hello { version: ckpt_abi::VERSION });
    if is_step_root() {
        return JobRoot::new(frame::from_bytes(&fs::read(step::LAUNCH)?)?, link, child_exits)?.run();
    }
    match link.receive_blocking()? {
        ToRoot::Launch(launch) => JobRoot::new(*launch, link, child_exits)?.run(),
        other => Err(io::Error::other(format!("expected to launch, but was sent {other:?}"))),
    }
}

fn is_step_root() -> bool {
    env::args_os().nth(1).is_some_and(|argument| argument == step::STEP_ROOT_ARGUMENT)
}
