//! Accepting connections, and refusing them when descriptors run out.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nearwire_proactor::{Done, Fd, Io, Op, OpId};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, SocketFlags, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::warning::Warning;

/// How long to wait after an accept has failed.
const PAUSE: Duration = Duration::from_millis(20);
/// How many waiting connections are refused in each pause.
const MAX_REFUSED: usize = 256;

/// Raises this process's limit on descriptors as far as it may, and gives it.
pub fn raise_descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    getrlimit(Resource::Nofile).current.and_then(|now| now.try_into().ok()).unwrap_or(usize::MAX)
}

/// Accepts connections for a handler. With no descriptor left, it turns those that wait away
/// instead of leaving them to hang, and goes on when there are some again.
pub struct Acceptor {
    listener: Option<Fd>,
    tag: u64,
    op: Option<OpId>,
    /// A descriptor that is closed when there are no others, to accept and refuse a connection.
    spare: Option<OwnedFd>,
    refusal: &'static [u8],
    takes_turns: bool,
    warning: Warning,
    has_early_connections: bool,
}

impl Acceptor {
    /// Its completions have `tag`. Those that it turns away are sent `refusal`.
    pub fn new(listener: impl Into<OwnedFd>, tag: u64, refusal: &'static [u8]) -> io::Result<Self> {
        let listener = Fd::new(listener)?;
        let waiting =
            poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&Timespec::default()));
        let has_early_connections = waiting != Ok(0);
        let listener = Some(listener);
        let spare = Some(spare()?);
        Ok(Self {
            listener,
            tag,
            op: None,
            spare,
            refusal,
            takes_turns: false,
            warning: Warning::default(),
            has_early_connections,
        })
    }

    /// Whether connections were waiting when it was made, as the one is for which systemd starts a
    /// server. Those have not inherited the options that were set on the listener since.
    pub fn has_early_connections(&self) -> bool {
        self.has_early_connections
    }

    /// Says whether other threads accept from the same socket. Then each waits anew after every
    /// connection, behind the others. An accept that repeats would stay first, and get them all.
    pub fn taking_turns(self, takes_turns: bool) -> Self {
        Self { takes_turns, ..self }
    }

    /// Starts to accept.
    pub fn start(&mut self, io: &Io) {
        let accept = if self.takes_turns { Op::accept } else { Op::accept_each };
        self.op = self.listener.as_ref().map(|fd| io.submit(self.tag, accept(fd)));
    }

    /// Stops for good. Connections that were accepted already still come.
    pub fn close(&mut self, io: &Io) {
        self.listener = None;
        self.op.inspect(|&op| io.cancel(op));
    }

    /// Whether it was closed, and no more can come.
    pub fn is_closed(&self) -> bool {
        self.listener.is_none() && self.op.is_none()
    }

    /// Takes a completion with its tag, and gives the connection if that is one.
    pub fn complete(&mut self, io: &Io, done: Done) -> Option<Fd> {
        match done {
            Done::Opened(Ok(socket)) => {
                if self.has_early_connections {
                    // This fails on a Unix socket, which has no need of it.
                    let _ = sockopt::set_tcp_nodelay(&socket, true);
                }
                if self.takes_turns {
                    self.start(io);
                }
                return Some(socket);
            }
            Done::Opened(Err(error)) if self.listener.is_some() => {
                if let Some(Errno::MFILE | Errno::NFILE) = Errno::from_io_error(&error) {
                    self.refuse_waiting();
                }
                self.op = Some(io.submit(self.tag, Op::sleep(PAUSE)));
            }
            _ => self.start(io),
        }
        None
    }

    /// Sends a connection the refusal, as far as that goes without waiting.
    pub fn refuse(&self, socket: impl AsFd) {
        // Closing with unread input resets the connection, which can discard the refusal.
        let _ = net::recv(&socket, &mut [0; 4096], net::RecvFlags::DONTWAIT);
        let _ = net::send(&socket, self.refusal, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Refuses the connections that wait, while there are no descriptors to serve them with.
    fn refuse_waiting(&mut self) {
        let Some(listener) = &self.listener else { return };
        self.spare = None;
        let waiting = std::iter::from_fn(|| net::accept_with(listener, SocketFlags::CLOEXEC).ok());
        for socket in waiting.take(MAX_REFUSED) {
            self.refuse(socket);
            self.warning.print("out of descriptors, so connections are refused; raise ulimit -n");
        }
        self.spare = spare().ok();
    }
}

fn spare() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}
