//! Each kernel mechanism bare: blocking calls on messages of a known size. Also Nearwire's batches.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{IntoRawFd, OwnedFd};
use std::process::{Child, Command};

use anyhow::{Context, Result, bail, ensure};
use libc::c_int;
use nearwire_bench::{Channel, Job, Port};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

#[derive(Clone, Copy, PartialEq)]
enum Calls {
    ReadWrite,
    Posix,
    SystemV,
}

/// Descriptors or queue ids, which live as long as the process.
pub struct Bare {
    calls: Calls,
    output: c_int,
    input: c_int,
    /// A type and then the message, for System V.
    typed: Vec<u8>,
}

fn checked(result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| std::io::Error::last_os_error().into())
}

fn inheritable(fd: impl Into<OwnedFd>) -> Result<c_int> {
    let fd = fd.into();
    fcntl_setfd(&fd, FdFlags::empty())?;
    Ok(fd.into_raw_fd())
}

/// The leader's output and input, and then the follower's.
fn connect(job: &Job) -> Result<[c_int; 4]> {
    let both_ways = |ours: OwnedFd, theirs: OwnedFd| {
        let (ours, theirs) = (inheritable(ours)?, inheritable(theirs)?);
        Ok([ours, ours, theirs, theirs])
    };
    let unix = |kind| {
        socketpair(AddressFamily::UNIX, kind, SocketFlags::empty(), None)
            .map(|(a, b)| both_ways(a, b))?
    };
    let queues = |make: &dyn Fn() -> Result<c_int>| {
        make().and_then(|out| make().map(|back| [out, back, back, out]))
    };
    match job.subject.trim_start_matches("bare ") {
        "pipe" => {
            let ((their_input, output), (input, their_output)) =
                (rustix::pipe::pipe()?, rustix::pipe::pipe()?);
            Ok([output, input, their_output, their_input].map(IntoRawFd::into_raw_fd))
        }
        "unix" => unix(SocketType::STREAM),
        "seqpacket" => unix(SocketType::SEQPACKET),
        "dgram" => unix(SocketType::DGRAM),
        "tcp" => {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let (ours, (theirs, _)) =
                (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
            ours.set_nodelay(true).and(theirs.set_nodelay(true))?;
            both_ways(ours.into(), theirs.into())
        }
        "udp" => {
            let (ours, theirs) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
            ours.connect(theirs.local_addr()?).and(theirs.connect(ours.local_addr()?))?;
            both_ways(ours.into(), theirs.into())
        }
        "mq" => queues(&|| {
            let name = CString::new(format!("/nearwire-peers-{}", std::process::id()))?;
            // SAFETY: zeroes are a valid `mq_attr`, and the name ends in NUL.
            unsafe {
                let mut size: libc::mq_attr = std::mem::zeroed();
                (size.mq_maxmsg, size.mq_msgsize) = (10, job.size as _);
                let queue = libc::mq_open(
                    name.as_ptr(),
                    libc::O_RDWR | libc::O_CREAT | libc::O_EXCL,
                    0o600,
                    &raw mut size,
                );
                checked(queue as isize)?;
                libc::mq_unlink(name.as_ptr());
                libc::fcntl(queue, libc::F_SETFD, 0);
                Ok(queue)
            }
        }),
        "sysv" => queues(&|| {
            // SAFETY: the call takes no memory.
            let id = unsafe { libc::msgget(libc::IPC_PRIVATE, 0o600) };
            checked(id as isize).map(|_| id)
        }),
        other => bail!("there is no bare {other}"),
    }
}

impl Bare {
    fn new(job: &Job, output: c_int, input: c_int) -> Self {
        let calls = match job.subject.as_str() {
            "bare mq" => Calls::Posix,
            "bare sysv" => Calls::SystemV,
            _ => Calls::ReadWrite,
        };
        Self { calls, output, input, typed: vec![1; 8 + job.size] }
    }
}

impl Port for Bare {
    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        let [output, input, their_output, their_input] = connect(job)?;
        follower.env("BARE_ENDS", format!("{their_output} {their_input}"));
        Ok((Self::new(job, output, input), follower.spawn()?))
    }

    fn follow(job: &Job) -> Result<Self> {
        let ends = std::env::var("BARE_ENDS")?;
        let (output, input) = ends.split_once(' ').context("no ends")?;
        Ok(Self::new(job, output.parse()?, input.parse()?))
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        let (start, len) = (message.as_ptr(), message.len());
        // SAFETY: each call reads only the message, or its copy behind a type.
        checked(unsafe {
            match self.calls {
                Calls::ReadWrite => libc::write(self.output, start.cast(), len),
                Calls::Posix => libc::mq_send(self.output, start.cast(), len, 0) as isize,
                Calls::SystemV => {
                    self.typed[8..].copy_from_slice(message);
                    libc::msgsnd(self.output, self.typed.as_ptr().cast(), len, 0) as isize
                }
            }
        })
        .map(drop)
    }

    #[inline(always)]
    fn recv(&mut self, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            let (start, len) = (into.as_mut_ptr(), into.len());
            // SAFETY: each call writes only within its buffer.
            let count = checked(unsafe {
                match self.calls {
                    Calls::ReadWrite => libc::read(self.input, start.cast(), len),
                    Calls::Posix => {
                        libc::mq_receive(self.input, start.cast(), len, std::ptr::null_mut())
                    }
                    Calls::SystemV => {
                        assert_eq!(8 + len, self.typed.len());
                        let count =
                            libc::msgrcv(self.input, self.typed.as_mut_ptr().cast(), len, 0, 0);
                        into.copy_from_slice(&self.typed[8..]);
                        count
                    }
                }
            })?;
            ensure!(count > 0, "the peer has gone");
            into = &mut into[count..];
        }
        Ok(())
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        if self.calls == Calls::SystemV {
            // SAFETY: this command takes no memory.
            unsafe { libc::msgctl(self.input, libc::IPC_RMID, std::ptr::null_mut()) };
        }
    }
}

/// Nearwire's `send_batch`, with up to 64 messages at a time.
pub struct Batched {
    channel: Channel,
    waiting: Vec<Vec<u8>>,
    count: usize,
}

impl Batched {
    fn new(channel: Channel, job: &Job) -> Self {
        Self { channel, waiting: vec![vec![0; job.size]; 64], count: 0 }
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.channel.tx.send_batch(&self.waiting[..std::mem::take(&mut self.count)])?)
    }
}

impl Port for Batched {
    fn lead(job: &Job, follower: Command) -> Result<(Self, Child)> {
        let subject = job.subject.trim_start_matches("batched?").into();
        Channel::lead(&Job { subject, ..job.clone() }, follower)
            .map(|(channel, child)| (Self::new(channel, job), child))
    }

    fn follow(job: &Job) -> Result<Self> {
        Channel::follow(job).map(|channel| Self::new(channel, job))
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.waiting[self.count].copy_from_slice(message);
        self.count += 1;
        if self.count == self.waiting.len() || nearwire_bench::is_last(message) {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        self.channel.recv(into)
    }
}
