//! ZeroMQ: a PAIR socket over `ipc://`.
//!
//! It blocks and does not poll, because its I/O thread shares the process's CPU.

use std::process::{Child, Command};

use anyhow::{Result, ensure};
use nearwire_bench::{Job, Port};

pub struct ZeroMq(zmq::Socket);

fn socket() -> Result<zmq::Socket> {
    let socket = zmq::Context::new().socket(zmq::PAIR)?;
    socket.set_sndhwm(10_000)?;
    socket.set_rcvhwm(10_000)?;
    socket.set_sndbuf(4 << 20)?;
    Ok(socket)
}

fn endpoint(leader: u32) -> String {
    format!("ipc://@nearwire-peers-{leader}")
}

impl Port for ZeroMq {
    fn lead(_: &Job, mut follower: Command) -> Result<(Self, Child)> {
        let socket = socket()?;
        socket.bind(&endpoint(std::process::id()))?;
        socket.set_linger(0)?;
        Ok((Self(socket), follower.spawn()?))
    }

    fn follow(_: &Job) -> Result<Self> {
        let socket = socket()?;
        socket.connect(&endpoint(std::os::unix::process::parent_id()))?;
        Ok(Self(socket))
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        Ok(self.0.send(message, 0)?)
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        ensure!(self.0.recv_into(into, 0)? == into.len(), "a message has the wrong size");
        Ok(())
    }
}
