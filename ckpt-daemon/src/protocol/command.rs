//! What `ckpt checkpoint`, `ckpt move` and `ckpt status` ask a running launcher, and their end of that call.

use super::address;
use anyhow::{Context, Result, anyhow, bail};
use ckpt_abi::{frame, message::Rank};
use ckpt_format::{Record, contact::ContactRecord};
use ckpt_lib::{doubt::Doubts, secret::Secret, secure};
use ckpt_storage::{Channel, Holder};
use serde::{Deserialize, Serialize};
use std::{
    io,
    net::{SocketAddr, TcpStream},
    thread,
    time::Duration,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The launcher sends [`Answer::Working`] this often, until it has the real answer.
pub const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// A command gives up on a launcher that has sent nothing for this long.
const SILENCE: Duration = Duration::from_secs(30);

/// How commands reach a launcher. It is kept in the lease, which only the prefix's owner can read.
#[derive(Clone, Debug)]
pub struct Contact {
    pub addresses: Vec<SocketAddr>,
    pub secret: Secret,
    /// This is false for a launcher of release 0.1.0.
    pub is_encrypted: bool,
    pub shares_folder: bool,
}

impl Contact {
    pub fn encode(&self) -> Vec<u8> {
        let Self { addresses, secret, is_encrypted, shares_folder } = self.clone();
        ContactRecord { addresses, secret: secret.to_bytes(), is_encrypted, shares_folder }.encode()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, ckpt_format::Error> {
        let ContactRecord { addresses, secret, is_encrypted, shares_folder } = ContactRecord::decode(bytes)?;
        Ok(Self { addresses, secret: Secret::from_bytes(secret), is_encrypted, shares_folder })
    }

    fn call(&self, address: SocketAddr) -> io::Result<Box<dyn Channel>> {
        let mut socket = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
        socket.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        let same_socket = socket.try_clone()?;
        let channel: Box<dyn Channel> = if self.is_encrypted {
            Box::new(secure::call(socket, &self.secret)?)
        } else {
            self.secret.greet(&mut socket)?;
            Box::new(socket)
        };
        same_socket.set_read_timeout(Some(SILENCE))?;
        Ok(channel)
    }
}

/// What a command asks of the launcher.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    Checkpoint { stop: bool },
    Move(MoveOrder),
    Status,
}

/// What `ckpt move` asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoveOrder {
    pub from: String,
    pub to: String,
    /// The user to log in as on the new host. By default it is the one on the old host.
    pub user: Option<String>,
    pub accepted: Doubts,
}

/// A move that has succeeded. This is also what `ckpt move --json` prints.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Moved {
    pub from: String,
    pub to: String,
    pub ranks: Vec<Rank>,
    /// How many bytes of memory were sent while the job ran.
    pub copied_bytes: u64,
    pub pause_seconds: f64,
    pub seconds: f64,
}

/// A move that is under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoveStatus {
    pub from: String,
    pub to: String,
    /// How much memory has been gone through, in all passes.
    pub copied_bytes: u64,
}

/// What the launcher sends back to a command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The real answer is still to come.
    Working,
    /// The checkpoint is durable, and the launcher has printed this line about it.
    Complete {
        num: u64,
        line: String,
    },
    Moved {
        moved: Moved,
        line: String,
    },
    Failed(String),
    Status(Box<Status>),
}

/// A running job. This is also what `ckpt status --json` prints.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub host: String,
    pub pid: u32,
    pub command: String,
    /// This is `starting`, `restarting`, `running`, `checkpointing`, `moving` or `ending`.
    pub state: String,
    /// What the round under way is doing.
    pub phase: Option<String>,
    pub moving: Option<MoveStatus>,
    pub nodes: Vec<NodeStatus>,
    /// What ranks on different hosts talk over: `tcp` or `rdma`.
    pub network: String,
    /// libfabric's provider, if ranks use one through the stand-in.
    pub provider: Option<String>,
    pub running_seconds: f64,
    pub restarts: u32,
    pub last_checkpoint: Option<u64>,
    pub last_checkpoint_time: Option<String>,
    pub next_checkpoint_seconds: Option<f64>,
    /// The time until the checkpoint and stop that come before a time limit.
    pub stop_seconds: Option<f64>,
    /// The running time that a crash would cost now.
    pub work_at_risk_seconds: f64,
    /// The share of the running time for which checkpoints have paused the job, from 0 to 1.
    pub paused_share: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub host: String,
    /// The ranks that have not ended.
    pub ranks: Vec<Rank>,
    pub lost: bool,
}

/// Puts `question` to the launcher that holds a lease, and waits for as long as it works on it.
pub fn ask(holder: &Holder, question: Question) -> Result<Answer> {
    let who = format!("the launcher (pid {} on {})", holder.pid, holder.host);
    let contact = match Contact::decode(&holder.contact) {
        Ok(contact) => contact,
        Err(error) if error.is_newer() => return Err(error).context(format!("cannot reach {who}")),
        Err(_) => bail!("the prefix is held by pid {} on {}, which is not a running job", holder.pid, holder.host),
    };
    let mut stream = connect(&contact, holder).with_context(|| format!("cannot reach {who}"))?;
    frame::write(&mut stream, &question).with_context(|| format!("cannot reach {who}"))?;
    loop {
        match frame::read(&mut stream).with_context(|| format!("{who} has stopped answering"))? {
            Some(Answer::Working) => {}
            Some(answer) => return Ok(answer),
            None => bail!("{who} ended before it answered"),
        }
    }
}

/// Connects to the launcher. All its addresses are tried at once, since a firewall may drop the packets to some.
fn connect(contact: &Contact, holder: &Holder) -> Result<Box<dyn Channel>> {
    let (sender, results) = crossbeam_channel::unbounded();
    let same_host = holder.host == address::host_name();
    for &address in contact.addresses.iter().filter(|address| same_host || !address.ip().is_loopback()) {
        let sender = sender.clone();
        let contact = contact.clone();
        thread::Builder::new().spawn(move || {
            let _ = sender.send(contact.call(address).with_context(|| address.to_string()));
        })?;
    }
    drop(sender);
    let mut failure = anyhow!("it has no address that another host can reach");
    for result in results {
        match result {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
