//! The thread that lets late joiners in, and keeps the name in place, while a publisher with `retain` is idle.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::Fanout;
use crate::Result;
use crate::error::Doing;
use crate::sys::poller::{poll, poll_one};
use crate::sys::{fd, signals};

/// How long the thread leaves a subscriber that it could not let in before it tries again.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Keeper {
    fanout: Arc<Mutex<Fanout>>,
    stop: Arc<OwnedFd>,
    thread: JoinHandle<()>,
}

fn lock(fanout: &Mutex<Fanout>) -> MutexGuard<'_, Fanout> {
    fanout.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Keeper {
    pub fn start(fanout: Fanout) -> Result<Self> {
        let fanout = Arc::new(Mutex::new(fanout));
        let start = || {
            let door = lock(&fanout).events().try_clone_to_owned().doing("copy a descriptor")?;
            let stop = Arc::new(fd::event(0)?);
            let (shared, stopped) = (Arc::clone(&fanout), Arc::clone(&stop));
            let thread = std::thread::Builder::new().name("nearwire-retain".into());
            // The program's own threads must get its signals.
            let thread = signals::blocked(|| thread.spawn(move || keep(&shared, &door, &stopped)));
            Ok(Self { fanout: Arc::clone(&fanout), stop, thread: thread.doing("start a thread")? })
        };
        start().inspect_err(|_| lock(&fanout).close(false))
    }

    pub fn lock(&self) -> MutexGuard<'_, Fanout> {
        lock(&self.fanout)
    }

    pub fn close(self, is_clean: bool) {
        let _ = rustix::io::write(&*self.stop, &1u64.to_ne_bytes());
        let _ = self.thread.join();
        lock(&self.fanout).close(is_clean);
    }
}

fn keep(fanout: &Mutex<Fanout>, door: &OwnedFd, stop: &OwnedFd) {
    let mut failed = false;
    loop {
        let mut fds = [stop, door].map(|fd| PollFd::new(fd, PollFlags::IN));
        let _ = if failed { poll_one(stop, PollFlags::IN, Some(PAUSE)).map(drop) } else { Ok(()) };
        let _ = poll(&mut fds, failed.then_some(Duration::ZERO));
        if !fds[0].revents().is_empty() {
            return;
        }
        // The publisher's next call reports what keeps failing.
        failed = lock(fanout).sweep(Some(Duration::ZERO)).is_err();
    }
}
