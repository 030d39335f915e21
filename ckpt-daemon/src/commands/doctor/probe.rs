//! `ckpt probe`: the process that the doctor checkpoints and restores.

use anyhow::{Context, Result, ensure};
use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
};

/// Prints `ready TOKEN MEMORY_BYTES` and waits for a line, with the token unread in a connection.
/// Then it reads the token and prints `alive TOKEN`. The end of stdin ends it quietly.
pub fn run() -> Result<u8> {
    let token = super::random_name()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
    let address = listener.local_addr()?;
    let send = || -> Result<(TcpStream, TcpStream)> {
        let mut near = TcpStream::connect(address).context("cannot connect over loopback")?;
        near.write_all(token.as_bytes())?;
        Ok((near, listener.accept()?.0))
    };
    let old = send()?;
    println!("ready {token} {}", nix::sys::sysinfo::sysinfo()?.ram_total());

    if std::io::stdin().read_line(&mut String::new())? == 0 {
        return Ok(0);
    }
    for (near, mut far) in [old, send()?] {
        drop(near);
        let mut received = String::new();
        far.read_to_string(&mut received).context("a connection did not survive")?;
        ensure!(received == token, "a connection delivered {received:?} in place of {token:?}");
    }
    println!("alive {token}");
    Ok(0)
}
