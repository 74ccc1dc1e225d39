//! The listening socket of a named receiver, and the epoll set of its connections.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::transport::kernel::listener::SocketListener;
use crate::wait::poller::Poller;

/// The listener's key in the poller.
pub const LISTENER: usize = usize::MAX;
/// How long new senders wait after an accept has failed, as at the descriptor limit.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Listening {
    pub listener: SocketListener,
    pub poller: Poller,
    /// While the listener is out of the poller: when it goes back in. A connection that cannot
    /// be accepted keeps it readable, so every wait would otherwise end at once.
    pub paused_until: Option<Instant>,
}

impl Listening {
    pub fn new(listener: SocketListener) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&listener, LISTENER)?;
        Ok(Self { listener, poller, paused_until: None })
    }

    pub fn try_accept(&mut self) -> Result<Option<OwnedFd>> {
        self.listener.try_accept().inspect_err(|_| {
            self.poller.remove(&self.listener);
            self.paused_until = Some(Instant::now() + PAUSE);
        })
    }

    /// Ends a pause that is over, or with `early`, any pause.
    pub fn resume(&mut self, early: bool) -> Result<()> {
        if self.paused_until.is_some_and(|until| early || Instant::now() >= until) {
            // If the listener cannot be added, another pause begins.
            self.paused_until = Some(Instant::now() + PAUSE);
            self.poller.add(&self.listener, LISTENER)?;
            self.paused_until = None;
        }
        Ok(())
    }

    pub fn restore_name(&mut self) -> Result<()> {
        if let Some(old) = self.listener.restore_name()? {
            self.poller.remove(&old);
            // The new socket enters the poller as if a pause had just ended.
            self.paused_until = Some(Instant::now());
        }
        self.resume(false)
    }

    /// How long a wait may last before there is something to do that has no event.
    pub fn longest_sleep(&self) -> Option<Duration> {
        let pause = self.paused_until.map(|until| until.saturating_duration_since(Instant::now()));
        pause.into_iter().chain(self.listener.name_check()).min()
    }
}
