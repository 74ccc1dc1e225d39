//! Each kernel mechanism bare: blocking calls on messages of a known size.

use std::ffi::CString;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use anyhow::{Context, Result, bail, ensure};
use nearwire_bench::{Job, worker::connection::Connection};
use nearwire_sys::{inherit, mq, sysv};
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

/// One side. In each array, the way out comes before the way in.
pub enum Bare {
    ReadWrite([OwnedFd; 2]),
    Posix([OwnedFd; 2]),
    /// The queues' ids, and a buffer for a type and the message after it.
    SystemV([i32; 2], Vec<u8>),
}

/// The leader's descriptors and the follower's.
fn connect(job: &Job) -> Result<[[OwnedFd; 2]; 2]> {
    let both_ways = |(ours, theirs): (OwnedFd, OwnedFd)| {
        Ok([[ours.try_clone()?, ours], [theirs.try_clone()?, theirs]])
    };
    let unix = |kind| both_ways(socketpair(AddressFamily::UNIX, kind, SocketFlags::empty(), None)?);
    match job.subject.trim_start_matches("bare ") {
        "pipe" => {
            let ((their_in, out), (back, their_out)) = (std::io::pipe()?, std::io::pipe()?);
            Ok([[out.into(), back.into()], [their_out.into(), their_in.into()]])
        }
        "unix" => unix(SocketType::STREAM),
        "seqpacket" => unix(SocketType::SEQPACKET),
        "dgram" => unix(SocketType::DGRAM),
        "tcp" => {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let ours = TcpStream::connect(listener.local_addr()?)?;
            let (theirs, _) = listener.accept()?;
            ours.set_nodelay(true).and(theirs.set_nodelay(true))?;
            both_ways((ours.into(), theirs.into()))
        }
        "udp" => {
            let (ours, theirs) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
            ours.connect(theirs.local_addr()?).and(theirs.connect(ours.local_addr()?))?;
            both_ways((ours.into(), theirs.into()))
        }
        "mq" => {
            let name = CString::new(format!("/nearwire-peers-{}", std::process::id()))?;
            let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
            let queue = || mq::open(&name, flags, (10, job.size)).inspect(|_| mq::unlink(&name));
            let (out, back) = (queue()?, queue()?);
            Ok([[out.try_clone()?, back.try_clone()?], [back, out]])
        }
        other => bail!("there is no bare {other}"),
    }
}

impl Bare {
    fn over(job: &Job, fds: [OwnedFd; 2]) -> Self {
        if job.subject == "bare mq" { Self::Posix(fds) } else { Self::ReadWrite(fds) }
    }

    fn system_v(job: &Job, ids: [i32; 2]) -> Self {
        Self::SystemV(ids, vec![1; sysv::TYPE + job.size])
    }
}

impl Connection for Bare {
    fn open(job: &Job, _leads: bool) -> Result<Self> {
        if let Ok(ids) = std::env::var("BARE_QUEUES") {
            return Ok(Self::system_v(job, serde_json::from_str(&ids)?));
        }
        let fds = inherit::take().ok().and_then(|(_, fds)| fds.try_into().ok());
        Ok(Self::over(job, fds.context("the leader passed no descriptors")?))
    }

    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        if job.subject == "bare sysv" {
            let (out, back) = (sysv::get(0, Some(0o600))?, sysv::get(0, Some(0o600))?);
            follower.env("BARE_QUEUES", serde_json::to_string(&[back, out])?);
            return Ok((Self::system_v(job, [out, back]), follower.spawn()?));
        }
        let [ours, theirs] = connect(job)?;
        let (description, theirs) = inherit::pass_to_child("bare", theirs.into())?;
        Ok((Self::over(job, ours), inherit::spawn(follower, description, theirs)?))
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        match self {
            Self::ReadWrite([out, _]) => _ = rustix::io::write(out, message)?,
            Self::Posix([out, _]) => mq::send(out, message, 0, None)?,
            Self::SystemV([out, _], buffer) => {
                buffer[sysv::TYPE..].copy_from_slice(message);
                sysv::send(*out, buffer, true)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            let count = match self {
                Self::ReadWrite([_, input]) => rustix::io::read(input, &mut *into)?,
                Self::Posix([_, input]) => mq::receive(input, into, None)?.0,
                Self::SystemV([_, input], buffer) => {
                    let count = sysv::receive(*input, buffer, 0, true)?;
                    into.copy_from_slice(&buffer[sysv::TYPE..]);
                    count
                }
            };
            ensure!(count > 0, "the peer has gone");
            into = &mut into[count..];
        }
        Ok(())
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        if let Self::SystemV([_, input], _) = self {
            sysv::remove(*input);
        }
    }
}
