//! The launcher's end of the calls that `ckpt checkpoint` and `ckpt status` make.

use super::{
    connection::{Connection, write_frame},
    inbox::{Caller, Inbox, Input},
    port::Port,
};
use crate::{
    job::settings::Settings,
    protocol::{
        address::{self, LOOPBACK},
        command::{Answer, Contact, KEEP_ALIVE, Question},
        link::Hello,
    },
    supervisor::action::CommandId,
};
use anyhow::Result;
use ckpt_lib::secret::Secret;
use serde::Deserialize;
use std::{collections::HashMap, io};
use tokio::sync::oneshot::{self, error::TryRecvError};

/// The first message on the port for commands.
#[derive(Deserialize)]
#[serde(untagged)]
enum Call {
    Command(Question),
    /// A proxy's connection has failed, and it calls again.
    Proxy(Hello),
}

/// Opens the port for commands, which closes when it is dropped, and says how to reach it.
pub fn open_port(settings: &Settings, shares_folder: bool, inbox: Inbox) -> Result<(Port, Contact)> {
    // The proxies need a port of the range more than commands do.
    let range = settings.port_range.filter(|(low, high)| low < high).map(|(low, high)| low + 1..=high);
    // A port outside the range may be closed to the proxies.
    let is_open_to_proxies = range.is_some() || settings.port_range.is_none();
    let for_callers = inbox.clone();
    let port = Port::open(range, Secret::generate()?, move |call, stream| async move {
        match call {
            // A command that has gone needs no answer.
            Call::Command(question) => serve(question, stream, for_callers).await.unwrap_or_default(),
            Call::Proxy(hello) => for_callers.send_input(Input::ProxyCall((hello, stream))),
        }
    })?;
    if is_open_to_proxies {
        inbox.send_input(Input::CommandPortOpen(port.callback()));
    }
    let mut addresses = address::outward(settings.iface.as_deref())?;
    addresses.push(LOOPBACK);
    let addresses = addresses.into_iter().map(|ip| (ip, port.number()).into()).collect();
    let contact = Contact { addresses, secret: port.secret().clone(), is_encrypted: true, shares_folder };
    Ok((port, contact))
}

async fn serve(question: Question, mut stream: Connection, inbox: Inbox) -> io::Result<()> {
    let (answer_sender, mut answer) = oneshot::channel();
    let (_serving, served) = oneshot::channel();
    inbox.send_input(Input::Command(question, Caller { answer: answer_sender, served }));
    loop {
        match tokio::time::timeout(KEEP_ALIVE, &mut answer).await {
            Ok(Ok(answer)) => return write_frame(&mut stream, &answer).await,
            Ok(Err(_)) => return Ok(()),
            Err(_) => write_frame(&mut stream, &Answer::Working).await?,
        }
    }
}

/// The commands that have called.
#[derive(Default)]
pub struct Commands {
    count: u64,
    waiting: HashMap<CommandId, Caller>,
    /// Each of these closes when an answer has been written.
    being_answered: Vec<oneshot::Receiver<()>>,
}

impl Commands {
    pub fn add(&mut self, caller: Caller) -> CommandId {
        self.count += 1;
        let id = CommandId(self.count);
        self.waiting.insert(id, caller);
        id
    }

    pub fn reply(&mut self, id: CommandId, answer: Answer) {
        let Some(caller) = self.waiting.remove(&id) else { return };
        let _ = caller.answer.send(answer);
        self.being_answered.retain_mut(|served| served.try_recv() == Err(TryRecvError::Empty));
        self.being_answered.push(caller.served);
    }

    /// Calls `done` once all answers so far have been written.
    pub fn when_replied(&mut self, done: impl FnOnce() + Send + 'static) {
        let being_answered = std::mem::take(&mut self.being_answered);
        tokio::spawn(async move {
            for served in being_answered {
                let _ = served.await;
            }
            done();
        });
    }
}
