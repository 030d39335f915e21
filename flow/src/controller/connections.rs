//! The connections to switches: their handshakes, and what has been installed through each.

use super::tables::Tables;
use crate::openflow::{FromSwitch, GroupCommand, LOCAL, SwitchId, ToSwitch};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::{Duration, Instant},
};

/// A switch is asked for its counters at each tick, so one that says nothing for this long is gone.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// The most warnings about one connection.
const MAX_WARNINGS: usize = 16;

pub type ConnectionId = u64;

#[derive(Debug)]
pub enum Output {
    Send(ConnectionId, ToSwitch),
    Close(ConnectionId),
}

#[derive(Default)]
pub struct Connections {
    all: BTreeMap<ConnectionId, Connection>,
    of_switch: BTreeMap<SwitchId, ConnectionId>,
    outputs: Vec<Output>,
}

struct Connection {
    /// What messages call the other end.
    name: String,
    switch: Option<SwitchId>,
    opened_at: Instant,
    heard_at: Instant,
    /// This is `None` until the switch has been taken over.
    installed: Option<Tables>,
    warnings: BTreeSet<String>,
}

impl Connections {
    pub fn open(&mut self, id: ConnectionId, peer: SocketAddr, now: Instant) {
        let name = format!("the caller at {peer}");
        let warnings = BTreeSet::new();
        self.all
            .insert(id, Connection { name, switch: None, opened_at: now, heard_at: now, installed: None, warnings });
        self.outputs.push(Output::Send(id, ToSwitch::Hello));
    }

    pub fn close(&mut self, id: ConnectionId, cause: &str) {
        let Some(connection) = self.all.remove(&id) else { return };
        if let Some(switch) = connection.switch {
            self.of_switch.remove(&switch);
        }
        tracing::warn!("{} is disconnected, as {cause}", connection.name);
        self.outputs.push(Output::Close(id));
    }

    pub fn close_silent(&mut self, now: Instant) {
        let silent = self.all.iter().filter(|(_, connection)| now - connection.heard_at > SILENCE_LIMIT);
        for id in Vec::from_iter(silent.map(|(&id, _)| id)) {
            self.close(id, &format!("it has not answered for {} s", SILENCE_LIMIT.as_secs()));
        }
    }

    /// Deals with what concerns only the connection. Returns the switch, if the controller should see the message.
    pub fn receive(&mut self, id: ConnectionId, message: &FromSwitch, now: Instant) -> Option<SwitchId> {
        let connection = self.all.get_mut(&id)?;
        // A caller has to finish its handshake in time, whatever else it sends.
        if connection.switch.is_some() {
            connection.heard_at = now;
        }
        match *message {
            FromSwitch::Hello { speaks_our_version: true } if connection.switch.is_none() => {
                self.outputs.push(Output::Send(id, ToSwitch::FeaturesRequest));
            }
            FromSwitch::Hello { speaks_our_version: false } => {
                self.close(
                    id,
                    "it does not speak OpenFlow 1.3; on Open vSwitch, set the bridge's protocols=OpenFlow13",
                );
            }
            FromSwitch::EchoRequest { transaction, ref data } => {
                self.outputs.push(Output::Send(id, ToSwitch::EchoReply { transaction, data: data.clone() }));
            }
            FromSwitch::Error { kind, code } => {
                self.warn_once(
                    id,
                    format!("it has refused a request, with OpenFlow's error type {kind} and code {code}"),
                );
            }
            FromSwitch::TableFull => {
                let switch = connection.switch;
                self.warn_once(id, "one of its tables is full".into());
                return switch;
            }
            FromSwitch::Features(switch) if connection.switch.is_none() => {
                connection.switch = Some(switch);
                connection.name = format!("switch {switch:016x}");
                if let Some(&earlier) = self.of_switch.get(&switch) {
                    self.close(earlier, "another connection has given the same datapath id");
                }
                self.of_switch.insert(switch, id);
                return Some(switch);
            }
            FromSwitch::Features(_) => {}
            FromSwitch::Ports(ref ports) => {
                let switch = connection.switch?;
                if let Some(local) = ports.iter().find(|port| port.number == LOCAL) {
                    connection.name = format!("switch {}", local.name);
                }
                return Some(switch);
            }
            _ => return connection.switch,
        }
        None
    }

    pub fn warn_once(&mut self, id: ConnectionId, text: String) {
        let Some(connection) = self.all.get_mut(&id) else { return };
        if connection.warnings.len() < MAX_WARNINGS && !connection.warnings.contains(&text) {
            tracing::warn!("{}: {text}", connection.name);
            connection.warnings.insert(text);
        }
    }

    /// Lists the switches that are connected.
    pub fn switches(&self) -> Vec<SwitchId> {
        self.of_switch.keys().copied().collect()
    }

    /// Lists those that have been taken over.
    pub fn controlled_switches(&self) -> Vec<SwitchId> {
        self.of_switch.keys().copied().filter(|&switch| self.is_controlled(switch)).collect()
    }

    /// Lists the switches that have not been taken over yet, each with the time for which it has been connected.
    pub fn waiting_switches(&self, now: Instant) -> Vec<(SwitchId, Duration)> {
        let waiting = self.all.values().filter(|connection| connection.installed.is_none());
        waiting.filter_map(|connection| Some((connection.switch?, now - connection.opened_at))).collect()
    }

    /// Whether the switch is connected, and holds only what this controller has installed.
    pub fn is_controlled(&self, switch: SwitchId) -> bool {
        self.of_switch.get(&switch).is_some_and(|id| self.all[id].installed.is_some())
    }

    /// Empties the switch's tables.
    pub fn take_over(&mut self, switch: SwitchId) {
        if let Some(connection) = self.of_switch.get(&switch).and_then(|id| self.all.get_mut(id)) {
            connection.installed = Some(Tables::default());
        }
        for message in [ToSwitch::DELETE_ALL_FLOWS, ToSwitch::DELETE_ALL_GROUPS, ToSwitch::Barrier] {
            self.send(switch, message);
        }
    }

    /// Sends what makes a controlled switch hold `wanted`.
    pub fn install(&mut self, switch: SwitchId, wanted: Tables) {
        let Some(&id) = self.of_switch.get(&switch) else { return };
        if wanted.is_cut_short {
            let text = "its entries do not fit into half of max_flows, so some traffic is slow; raise max_flows";
            self.warn_once(id, text.into());
        }
        let Some(installed) = self.all.get_mut(&id).and_then(|connection| connection.installed.as_mut()) else {
            return;
        };
        self.outputs.extend(changes(installed, &wanted).into_iter().map(|message| Output::Send(id, message)));
        *installed = wanted;
    }

    /// A message for a switch that is not connected is dropped.
    pub fn send(&mut self, switch: SwitchId, message: ToSwitch) {
        self.outputs.extend(self.of_switch.get(&switch).map(|&id| Output::Send(id, message)));
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }
}

/// Deletions come first, so that the tables never pass their limit. Groups come before the entries that use them.
fn changes(old: &Tables, new: &Tables) -> Vec<ToSwitch> {
    let unwanted_flows = old.flows.keys().filter(|key| !new.flows.contains_key(key));
    let mut messages: Vec<_> = unwanted_flows.cloned().map(ToSwitch::DeleteFlow).collect();
    for &id in old.groups.keys().filter(|id| !new.groups.contains_key(id)) {
        messages.push(ToSwitch::Group { command: GroupCommand::Delete, id, ports: Vec::new() });
    }
    for (&id, ports) in new.groups.iter().filter(|(id, ports)| old.groups.get(id) != Some(ports)) {
        let command = if old.groups.contains_key(&id) { GroupCommand::Modify } else { GroupCommand::Add };
        messages.push(ToSwitch::Group { command, id, ports: ports.clone() });
    }
    if !messages.is_empty() {
        messages.push(ToSwitch::Barrier);
    }
    let mut changed: Vec<_> =
        new.flows.iter().filter(|(key, instructions)| old.flows.get(key) != Some(instructions)).collect();
    // Each table's last resort comes first, in case it is small. Then no packet is sent on to a table that is not ready.
    changed.sort_by_key(|(key, _)| (key.priority != 0, Reverse(key.table), Reverse(key.priority)));
    messages
        .extend(changed.into_iter().map(|(key, instructions)| ToSwitch::add_flow(key.clone(), instructions.clone())));
    messages
}
