//! A thread for work that may block, which the control loop must never do.

use crossbeam_channel::{Receiver, Sender};
use std::{io, thread};

type Task<S> = Box<dyn FnOnce(&mut S) + Send>;

/// Runs tasks on its state, in order.
pub struct Worker<S>(Sender<Task<S>>);

impl<S: Send + 'static> Worker<S> {
    pub fn spawn(name: &str, mut state: S) -> io::Result<Self> {
        let (sender, tasks) = crossbeam_channel::unbounded::<Task<S>>();
        thread::Builder::new().name(name.into()).spawn(move || tasks.iter().for_each(|task| task(&mut state)))?;
        Ok(Self(sender))
    }

    pub fn run(&self, task: impl FnOnce(&mut S) + Send + 'static) {
        // The thread ends early only by a panic, which it has reported.
        let _ = self.0.send(Box::new(task));
    }

    /// Like `run`, with a channel for the result.
    pub fn ask<T: Send + 'static>(&self, task: impl FnOnce(&mut S) -> T + Send + 'static) -> Receiver<T> {
        let (sender, result) = crossbeam_channel::bounded(1);
        self.run(move |state| drop(sender.send(task(state))));
        result
    }
}

impl<S> Clone for Worker<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
