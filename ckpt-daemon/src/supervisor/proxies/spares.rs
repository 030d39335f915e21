//! The proxies that serve no node: those that a move has started, and those that it has replaced.

use super::{Connection, Proxy, ProxySet};
use crate::job::Host;
use crate::supervisor::{action::ProxyAction, context::Context};
use ckpt_abi::message::NodeId;
use std::{collections::BTreeMap, time::Instant};

impl ProxySet {
    /// Expects a proxy on `host` that serves no node yet, and returns its number.
    pub fn add_spare(&mut self, host: &Host, now: Instant) -> NodeId {
        let spare = self.numbers.new_spare();
        self.proxies.insert(spare, Proxy::new(host, now));
        self.unconnected += 1;
        self.last_connect = now;
        spare
    }

    /// Has `spare` serve `node`, and tells the proxy that has done so to end. That one's ranks must be frozen.
    pub fn replace(&mut self, node: NodeId, spare: NodeId, context: &mut Context) {
        self.numbers.swap(node, spare);
        swap_keys(&mut self.proxies, node, spare);
        swap_keys(&mut self.broken, node, spare);
        for number in self.starters.iter_mut().flatten().flat_map(|starter| &mut starter.info.nodes) {
            *number =
                [(node, spare), (spare, node)].iter().find(|(old, _)| old == number).map_or(*number, |pair| pair.1);
        }
        self.dismiss_spare(spare, context);
    }

    /// Tells a proxy that serves no node to end. Its ranks are frozen, and it is never told to thaw them.
    pub fn dismiss_spare(&mut self, spare: NodeId, context: &mut Context) {
        let Some(proxy) = self.proxies.get_mut(&spare) else { return };
        if std::mem::take(&mut proxy.is_in_use) {
            context.proxy(ProxyAction::Dismiss(self.numbers.for_driver(spare)));
        }
        if !matches!(proxy.connection, Connection::Awaited | Connection::NeverOpened) {
            return;
        }
        proxy.connection = Connection::NeverOpened;
        self.unconnected -= 1;
        for (index, starter) in self.starters.iter_mut().flatten().enumerate() {
            if starter.is_running && starter.info.nodes.contains(&spare) && !starter.was_killed {
                starter.was_killed = true;
                context.proxy(ProxyAction::KillStarter(index));
            }
        }
    }
}

fn swap_keys<T>(map: &mut BTreeMap<NodeId, T>, one: NodeId, other: NodeId) {
    let swapped = [(other, map.remove(&one)), (one, map.remove(&other))];
    map.extend(swapped.into_iter().filter_map(|(key, value)| Some((key, value?))));
}
