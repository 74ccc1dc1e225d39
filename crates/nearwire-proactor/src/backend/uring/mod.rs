//! The io_uring back end.
//!
//! A slot that is not `Queued` has exactly one submission, whose user data is the slot's key. The
//! slot stays in the table until that submission's last completion, so the kernel never outlasts
//! the memory or the descriptors that it was given.
#![allow(unsafe_code)]

mod buffers;
mod entry;

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, Probe, cqueue, opcode, squeue};
use rustix::event::PollFlags;
use rustix::io::Errno;

use self::buffers::Buffers;
use crate::backend::nonblocking::{should_retry, try_now};
use crate::backend::table::{OpId, Slot, Stage, Table, has_more};
use crate::op::completion::Value;
use crate::op::pool::Pool;
use crate::op::submission::{Interest, Work};
use crate::options::Options;

/// The user data of a cancellation. Its result is not needed, since the cancelled operation has a
/// completion of its own.
const IGNORED: u64 = u64::MAX;
/// The completion queue is this many times the submission queue, for multishot operations.
const COMPLETIONS: u32 = 8;
/// After a sleep that waited for several completions and got only one, this many wait for just one.
const UNBATCHED_SLEEPS: u32 = 64;

pub struct Uring {
    ring: IoUring,
    buffers: Option<Buffers>,
    pool: Rc<Pool>,
    multishot: bool,
    /// Whether the kernel runs completion work only when this thread asks for completions.
    deferred: bool,
    /// How many completions a sleep waits for, and for how many microseconds.
    gather: (usize, u32),
    /// How many of the [`UNBATCHED_SLEEPS`] are left.
    unbatched_sleeps: u32,
    cancels: VecDeque<OpId>,
    reaped: Vec<cqueue::Entry>,
}

impl Uring {
    /// # Safety
    ///
    /// Every call must be given the same table. Neither that nor this may be dropped while a slot
    /// is `InKernel`, and nothing else may change or remove such a slot's work or its `uring` state,
    /// since the kernel has pointers into both.
    pub unsafe fn new(options: &Options, pool: Rc<Pool>) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder.setup_cqsize(options.entries * COMPLETIONS).setup_clamp();
        let mut modern = builder.clone();
        modern.setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag().setup_submit_all();
        let ring = match (!options.basic).then(|| modern.build(options.entries)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::InvalidInput => return Err(error),
            Some(Ok(ring)) => ring,
            _ => builder.build(options.entries)?,
        };
        let has = ring.params();
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if !(has.is_feature_ext_arg() && has.is_feature_nodrop() && entry::are_supported(&probe)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // A seccomp filter may allow `io_uring_setup` and deny `io_uring_enter`, so try that too.
        ring.submit()?;
        // SAFETY: the caller does not drop this back end, which owns the buffers, while the kernel
        // has an operation.
        let buffers = (!options.basic).then(|| unsafe { Buffers::register(&ring, &pool) }.ok());
        Ok(Self {
            deferred: has.is_setup_single_issuer(),
            multishot: !options.basic,
            buffers: buffers.flatten(),
            ring,
            pool,
            gather: (1, 0),
            unbatched_sleeps: 0,
            cancels: VecDeque::new(),
            reaped: Vec::new(),
        })
    }

    pub fn features(&self) -> Vec<&'static str> {
        let all =
            [(self.deferred, "deferred task work"), (self.buffers.is_some(), "a buffer ring")];
        all.into_iter().filter_map(|(has, name)| has.then_some(name)).collect()
    }

    pub fn gather(&mut self, count: usize, within: Duration) {
        let micros = within.as_micros().min(1_000_000) as u32;
        let is_possible = self.ring.params().is_feature_min_timeout() && count > 1 && micros > 0;
        self.gather = if is_possible { (count.min(1024), micros) } else { (1, 0) };
    }

    pub fn cancel(&mut self, id: OpId) {
        self.cancels.push_back(id);
    }

    /// Fills the submission queue. What has no room stays queued for the next turn.
    pub fn start(&mut self, table: &mut Table) -> io::Result<()> {
        if let Some(buffers) = &mut self.buffers {
            buffers.refill();
        }
        // The kernel takes submissions in order, so a cancellation cannot hit a later operation
        // that has been given the same slot.
        while !self.cancels.is_empty() && self.make_room()? {
            let Some(id) = self.cancels.pop_front() else { break };
            if table.get(id).is_some_and(|slot| slot.stage != Stage::Queued) {
                self.push(&opcode::AsyncCancel::new(id.key as u64).build().user_data(IGNORED));
            }
        }
        for _ in 0..table.queued.len() {
            if !self.make_room()? {
                break;
            }
            let Some(key) = table.queued.pop_front() else { break };
            self.launch(table, key);
        }
        Ok(())
    }

    /// Whether a cancellation still waits for room in the submission queue.
    pub fn is_behind(&self) -> bool {
        !self.cancels.is_empty()
    }

    /// Submits what is queued, waits up to `timeout`, and records the completions in the table.
    pub fn collect(&mut self, table: &mut Table, timeout: Duration) -> io::Result<()> {
        let (wanted, micros) = match self.gather {
            _ if timeout.is_zero() => (0, 0),
            (_, micros) if timeout.as_micros() <= micros.into() => (1, 0),
            // A new submission may complete at once, and that completion should not be held back.
            _ if !self.ring.submission().is_empty() => (1, 0),
            _ if self.unbatched_sleeps > 0 => {
                self.unbatched_sleeps -= 1;
                (1, 0)
            }
            gather => gather,
        };
        if wanted > 0 || self.needs_entering() {
            self.enter(timeout, wanted, micros)?;
        }
        let mut reaped = std::mem::take(&mut self.reaped);
        reaped.extend(self.ring.completion());
        if wanted > 1 && reaped.len() == 1 {
            // Waiting for more only added delay, as it does when a single peer waits for each
            // answer before it asks again.
            self.unbatched_sleeps = UNBATCHED_SLEEPS;
        }
        for completion in reaped.drain(..).filter(|completion| completion.user_data() != IGNORED) {
            self.finish(table, &completion);
        }
        self.reaped = reaped;
        Ok(())
    }

    fn needs_entering(&mut self) -> bool {
        let queue = self.ring.submission();
        !queue.is_empty() || queue.taskrun() || queue.cq_overflow()
    }

    /// Submits, and waits for `wanted` completions. Once `micros` have passed, one is enough.
    fn enter(&mut self, timeout: Duration, wanted: usize, micros: u32) -> io::Result<()> {
        let time = Timespec::from(timeout);
        let args = SubmitArgs::new().min_wait_usec(micros).timespec(&time);
        // Without this flag, the time that the thread sleeps is counted as iowait.
        let idle = match self.ring.params().is_feature_no_iowait() {
            true => EnterFlags::NO_IOWAIT,
            false => EnterFlags::empty(),
        };
        let submitter = self.ring.submitter();
        let Err(error) = submitter.submit_with_args_and_flags(wanted, &args, idle) else {
            return Ok(());
        };
        // `BUSY` and `AGAIN` ask for completions to be taken first. The submissions stay queued.
        match Errno::from_io_error(&error) {
            Some(Errno::TIME | Errno::INTR | Errno::BUSY | Errno::AGAIN) => Ok(()),
            _ => Err(error),
        }
    }

    fn make_room(&mut self) -> io::Result<bool> {
        if self.ring.submission().is_full() {
            self.enter(Duration::ZERO, 0, 0)?;
        }
        Ok(!self.ring.submission().is_full())
    }

    fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: the entry points only to what its slot owns, and that outlasts its completion.
        let pushed = unsafe { self.ring.submission().push(entry) };
        pushed.expect("room was made for it");
    }

    /// Submits an operation, or tries it directly and submits a poll if it has to wait.
    fn launch(&mut self, table: &mut Table, key: usize) {
        let slot = &mut table.slots[key];
        if slot.cancelled {
            table.complete(key, Err(Errno::CANCELED));
            return;
        }
        let has_buffers = self.buffers.as_ref().is_some_and(|buffers| buffers.in_kernel > 0);
        let buffer_size = has_buffers.then_some(self.pool.size as u32);
        if let Some(entry) = entry::build(slot, self.multishot, buffer_size) {
            slot.stage = Stage::InKernel;
            return self.push(&entry.user_data(key as u64));
        }
        let outcome = match (try_now(&mut slot.work, &self.pool), slot.work.awaits()) {
            (None, Some((fd, interest))) => {
                slot.stage = Stage::Parked;
                let wait =
                    slot.uring.pauses.map_or_else(|| entry::poll(fd, interest), entry::pause);
                return self.push(&wait.user_data(key as u64));
            }
            (outcome, _) => outcome.unwrap_or(Err(Errno::AGAIN)),
        };
        if table.complete(key, outcome) {
            table.queue(key);
        }
    }

    /// Handles one completion of the ring. It ends its operation, or queues that to run again.
    fn finish(&mut self, table: &mut Table, completion: &cqueue::Entry) {
        let (key, result) = (completion.user_data() as usize, completion.result());
        let buffer = cqueue::buffer_select(completion.flags()).zip(self.buffers.as_mut());
        // SAFETY: the completion names this buffer.
        let chunk =
            buffer.map(|(id, buffers)| unsafe { buffers.claim(id, result.max(0) as usize) });
        let slot = &mut table.slots[key];
        if is_poll_without_room(slot, result) {
            slot.uring.pauses = Some(slot.uring.pauses.map_or(0, |count| count + 1));
            slot.uring.direct = true;
            return table.queue(key);
        }
        let outcome = match (result, chunk) {
            (..0, _) => Err(Errno::from_raw_os_error(-result)),
            _ if slot.stage == Stage::Parked => return table.queue(key),
            (_, Some(chunk)) => Ok(Value::Chunk(chunk)),
            // SAFETY: the slot is `InKernel`, so this is the result of what was built for it.
            (_, None) => Ok(unsafe { entry::value(slot, result) }),
        };
        if cqueue::more(completion.flags()) {
            // The kernel will complete this submission again, so the slot must stay. An outcome
            // that would free it is left out.
            if slot.work.repeats() && has_more(&outcome) {
                table.complete(key, outcome);
            }
            return;
        }
        // A receive that found the buffer ring empty reads directly instead. If it were only
        // submitted again, an earlier receive could take every buffer in every turn.
        let is_starved =
            matches!((&outcome, &slot.work), (Err(Errno::NOBUFS), Work::Receive { .. }));
        let outcome = if is_starved { try_now(&mut slot.work, &self.pool) } else { Some(outcome) };
        let Some(outcome) = outcome else { return table.queue(key) };
        let Slot { work, uring, .. } = slot;
        match outcome {
            Err(Errno::AGAIN) if !matches!(work, Work::Close { .. }) => uring.direct = true,
            Err(Errno::INVAL) if work.repeats() && !uring.single_shot => uring.single_shot = true,
            Err(errno) if should_retry(work, errno) => {}
            outcome => {
                if !table.complete(key, outcome) {
                    return;
                }
            }
        }
        table.queue(key);
    }
}

/// Whether a wait for room to write has ended without any, so that a pause must replace the poll.
/// Once the peer has shut its side down, io_uring ends every poll at once, whatever it waits for.
fn is_poll_without_room(slot: &Slot, result: i32) -> bool {
    let is_poll = slot.stage == Stage::Parked || matches!(slot.work, Work::Poll { .. });
    let wants_room = matches!(slot.work.awaits(), Some((_, Interest::Writable)));
    let write_events = i32::from((PollFlags::OUT | PollFlags::ERR | PollFlags::HUP).bits());
    let has_other_events = result >= 0 && result & write_events == 0;
    let pause_has_ended = result == -Errno::TIME.raw_os_error();
    is_poll && wants_room && (has_other_events || pause_has_ended)
}
