//! Proving, before any rank starts, that connections between the hosts can be made again after a checkpoint.

use super::{
    local::await_handshake,
    simultaneous_open::{RendezvousPorts, connect_active, connect_passive},
};
use crate::{
    coordinator::Coordinator,
    sys::net::{AddressPair, tcp_socket_for},
    tcp::{
        context::NodeContext,
        mesh::message::{Body, Offer, RoundTag},
        timeout::{OnTimeout, PEER_TIMEOUT},
    },
};
use anyhow::{Context, Result, bail};
use ckpt_abi::message::NodeId;
use std::net::SocketAddr;

/// Does a simultaneous open with the previous node and with the next one, on sockets of our own.
pub fn make_trial_connections(node: &NodeContext, tag: RoundTag, coordinator: &dyn Coordinator) -> Result<()> {
    let failure = |other| {
        format!(
            "connections with {} could not be joined again after a checkpoint. \
             Hosts must be able to connect to each other on any TCP port, with no address translation",
            node.mesh.describe(other)
        )
    };
    let send_address = |other: NodeId, address: SocketAddr| {
        let offer = Offer { wire: AddressPair { local: address, peer: address }, address, resend_follows: false };
        node.mesh.send(other, tag, Body::Offer(vec![offer]))
    };
    let receive_address = |other: NodeId| match node.mesh.receive(other, tag, OnTimeout::FailRound, coordinator)? {
        Some(Body::Offer(offers)) if offers.len() == 1 => Ok(offers[0].address),
        _ => bail!(failure(other)),
    };

    // Each node is the active end towards the previous node, and the passive end towards the next.
    let [previous, next] = node.layout.previous_and_next();
    let active_ip = node.layout.local_ip_towards(previous, None);
    let passive_ip = node.layout.local_ip_towards(next, None);
    let active = tcp_socket_for(active_ip)?;
    let passive = tcp_socket_for(passive_ip)?;

    let mut ports = RendezvousPorts::default();
    let passive_address = ports
        .bind_passive(&passive, passive_ip, true)
        .with_context(|| format!("cannot prepare a socket on {passive_ip}"))?;
    send_address(next, passive_address)?;

    let address_of_previous = receive_address(previous)?;
    let active_address = connect_active(&active, active_ip, address_of_previous).with_context(|| failure(previous))?;
    send_address(previous, active_address)?;

    let address_of_next = receive_address(next)?;
    connect_passive(&passive, address_of_next).with_context(|| failure(next))?;

    for (other, socket) in [(next, &passive), (previous, &active)] {
        await_handshake(socket, PEER_TIMEOUT / 4, || coordinator.is_called_off()).with_context(|| failure(other))?;
    }
    Ok(())
}
