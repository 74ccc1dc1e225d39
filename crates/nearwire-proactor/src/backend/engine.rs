//! Starts operations, waits, and gathers their completions, on either back end.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::backend::epoll::Epoll;
use crate::backend::spin::Spin;
use crate::backend::table::{OpId, Owner, Stage, Table};
use crate::backend::uring::Uring;
use crate::op::completion::{Done, Value};
use crate::op::pool::Pool;
use crate::op::submission::{Op, Work};
use crate::options::{Backend, Options};

/// How long a drop waits for cancelled operations to end. Only a stuck disk takes longer.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// Older kernels take epoll's timeout in 31 bits of milliseconds.
const MAX_SLEEP: Duration = Duration::from_secs(86_400);

enum Kernel {
    Uring(Box<Uring>),
    Epoll(Epoll),
}

pub struct Engine {
    table: Table,
    /// `None` once it has been shut down.
    kernel: Option<Kernel>,
    /// The slot of each timer, by its time and serial number.
    timers: BTreeMap<(Instant, u64), usize>,
    spin: Spin,
    /// The process that made it, to recognise a forked child.
    process: u32,
    pub backend: Backend,
    pub description: String,
}

impl Engine {
    pub fn new(options: &Options) -> io::Result<Self> {
        options.check()?;
        let (kernel, description) = Kernel::open(options)?;
        Ok(Self {
            table: Table::default(),
            backend: if let Kernel::Uring(_) = kernel { Backend::Uring } else { Backend::Epoll },
            kernel: Some(kernel),
            timers: BTreeMap::new(),
            spin: Spin::new(options.spin),
            process: std::process::id(),
            description,
        })
    }

    pub fn is_shut_down(&self) -> bool {
        self.kernel.is_none()
    }

    pub fn submit(&mut self, Op { work, error }: Op, owner: Owner) -> OpId {
        let error = error.or(self.is_shut_down().then_some(Errno::CANCELED));
        let id = self.table.insert(work, owner);
        match (error, &self.table.slots[id.key].work) {
            (Some(errno), _) => _ = self.table.complete(id.key, Err(errno)),
            (_, work) if work.is_empty() => _ = self.table.complete(id.key, Ok(Value::Count(0))),
            (_, Work::Timer { at }) => self.timers.extend(at.map(|at| ((at, id.serial), id.key))),
            _ => self.table.queue(id.key),
        }
        id
    }

    pub fn cancel(&mut self, id: OpId) {
        let Some(slot) = self.table.get(id) else { return };
        if slot.cancelled || matches!(slot.work, Work::Close { .. }) {
            return;
        }
        slot.cancelled = true;
        match (&slot.work, &mut self.kernel) {
            (Work::Timer { at }, _) => {
                if let Some(at) = *at {
                    self.timers.remove(&(at, id.serial));
                }
                self.table.complete(id.key, Err(Errno::CANCELED));
            }
            // The back end sees the flag when it comes to start the operation.
            _ if slot.stage == Stage::Queued => {}
            (_, Some(Kernel::Uring(uring))) => uring.cancel(id),
            (_, Some(Kernel::Epoll(epoll))) => epoll.cancel(&mut self.table, id.key),
            (_, None) => {}
        }
    }

    pub fn gather(&mut self, count: usize, within: Duration) {
        if let Some(Kernel::Uring(uring)) = &mut self.kernel {
            uring.gather(count, within);
        }
    }

    pub fn cancel_all(&mut self, chosen: impl Fn(&Owner) -> bool) {
        let slots = self.table.slots.iter().filter(|(_, slot)| chosen(&slot.owner));
        let ids: Vec<_> = slots.map(|(key, _)| self.table.id(key)).collect();
        ids.into_iter().for_each(|id| self.cancel(id));
    }

    /// Takes the completions so far, in exchange for an empty list whose memory is used again.
    pub fn swap_done(&mut self, list: &mut VecDeque<(Owner, Done)>) {
        std::mem::swap(&mut self.table.done, list);
    }

    /// Starts what is queued, and waits up to `timeout` for a completion. It may end early.
    pub fn turn(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let (Some(kernel), table) = (&mut self.kernel, &mut self.table) else { return Ok(()) };
        kernel.start(table)?;
        let first_timer = self.timers.first_key_value().map(|((at, _), _)| *at);
        let until_needed = match first_timer {
            _ if kernel.is_busy(table) => Duration::ZERO,
            Some(at) => at.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        };
        let timeout = timeout.unwrap_or(Duration::MAX).min(until_needed).min(MAX_SLEEP);
        if timeout.is_zero() || self.spin.is_off() {
            kernel.collect(table, timeout)?;
        } else {
            kernel.wait(table, timeout, &mut self.spin)?;
        }
        if first_timer.is_some() {
            let now = Instant::now();
            while let Some(due) = self.timers.first_entry().filter(|first| first.key().0 <= now) {
                table.complete(due.remove(), Ok(Value::Count(0)));
            }
        }
        Ok(())
    }

    /// Cancels every operation, and waits until the kernel no longer uses their memory.
    pub fn shut_down(&mut self) {
        // A forked child shares its parent's ring, and must not cancel the parent's operations. It
        // need not wait for them either, since the kernel writes only to the parent's memory.
        if self.is_shut_down() || self.process != std::process::id() {
            self.kernel = None;
            return;
        }
        self.cancel_all(|_| true);
        self.spin = Spin::new(Duration::ZERO);
        let start = Instant::now();
        while !self.table.slots.is_empty() {
            let left = SHUTDOWN_TIMEOUT.saturating_sub(start.elapsed());
            if left.is_zero() || self.turn(Some(left)).is_err() {
                // The kernel may still write to this memory, so it can never be used again.
                std::mem::forget((std::mem::take(&mut self.table.slots), self.kernel.take()));
            }
        }
        self.kernel = None;
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl Kernel {
    /// Sets up the back end that `options` ask for, and describes it for a log.
    fn open(options: &Options) -> io::Result<(Self, String)> {
        let pool = Pool::new(options.buffer_count as u16, options.buffer_size)?;
        if options.backend == Backend::Epoll {
            return Ok((Self::Epoll(Epoll::new(pool)?), "epoll, as asked".into()));
        }
        // SAFETY: the engine gives it only its own table, and runs `shut_down` before either is
        // dropped. The engine itself completes only timers and operations that never started.
        match unsafe { Uring::new(options, pool.clone()) } {
            Ok(uring) => {
                let description = match &uring.features()[..] {
                    [] => "io_uring".into(),
                    features => format!("io_uring, with {}", features.join(" and ")),
                };
                Ok((Self::Uring(Box::new(uring)), description))
            }
            Err(error) if options.backend == Backend::Uring => {
                Err(io::Error::new(error.kind(), explain(&error)))
            }
            Err(error) => {
                Ok((Self::Epoll(Epoll::new(pool)?), format!("epoll, because {}", explain(&error))))
            }
        }
    }

    fn start(&mut self, table: &mut Table) -> io::Result<()> {
        match self {
            Self::Uring(uring) => return uring.start(table),
            Self::Epoll(epoll) => epoll.start(table),
        }
        Ok(())
    }

    fn collect(&mut self, table: &mut Table, timeout: Duration) -> io::Result<()> {
        match self {
            Self::Uring(uring) => uring.collect(table, timeout),
            Self::Epoll(epoll) => epoll.collect(table, timeout),
        }
    }

    /// Whether there is something to do instead of waiting.
    fn is_busy(&self, table: &Table) -> bool {
        let behind = matches!(self, Self::Uring(uring) if uring.is_behind());
        behind || !table.done.is_empty() || !table.queued.is_empty()
    }

    /// Like [`collect`](Self::collect), but polls for a while before it sleeps.
    fn wait(&mut self, table: &mut Table, timeout: Duration, spin: &mut Spin) -> io::Result<()> {
        let mut poll = || match self.collect(table, Duration::ZERO) {
            Ok(()) if !self.is_busy(table) => None,
            result => Some(result),
        };
        // What is ready at once is not a wait, and must not count as a spin that paid.
        if let Some(result) = poll() {
            return result;
        }
        let start = Instant::now();
        if let Some(result) = spin.run(start, timeout, poll) {
            return result;
        }
        self.collect(table, timeout.saturating_sub(start.elapsed()))?;
        if self.is_busy(table) {
            spin.woke_after(start.elapsed());
        }
        Ok(())
    }
}

/// Says why io_uring cannot be used, and what would help.
fn explain(error: &io::Error) -> String {
    let cause = match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::ACCESS) => {
            "is denied, by a seccomp filter such as Docker's or by kernel.io_uring_disabled"
        }
        Some(Errno::NOMEM) => "has too little locked memory; raise ulimit -l",
        Some(Errno::NOSYS) => "is not in this kernel, or a seccomp filter hides it",
        Some(Errno::INVAL) | None => "is older than that of Linux 5.11",
        Some(_) => "cannot be set up",
    };
    format!("io_uring {cause} ({error})")
}
