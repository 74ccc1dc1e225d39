//! A publisher: hands each message to all its subscribers.

pub mod admission;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nearwire_sys::clock::{Tick, monotonic};
use slab::Slab;

use super::feed::{Body, Feed, Item, words};
use super::history::History;
use super::members::{Members, Role};
use super::spool::Lane;
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{FIRST_LINE, MESSAGES, RECEIVER, SENDER};
use crate::memory::pool::{Chunk, Pool};
use crate::memory::region::Region;
use crate::message::loan::Loan;
use crate::transport::shm::connection::control::Control;
use crate::transport::shm::connection::link::share_cpu;
use crate::transport::shm::names::socket::NamedSocket;
use crate::transport::shm::names::statistics::Board;
use crate::transport::shm::ring::wake_flag::Recheck;
use crate::transport::{Outgoing, Publishing};
use crate::wait::deadline::Deadline;
use crate::wait::poller::Poller;
use crate::wait::spin::{BATCH_WAIT, WaitPolicy};
use crate::wait::wakeup::Wakeup;

/// The door's key in the poller.
const LISTENER: usize = usize::MAX;
/// While the pool has room: the allocations between looks at what the subscribers are done with.
const RECLAIM_EVERY: u32 = 32;
/// For a message this long it is done every time. One chunk more in the rotation can push them all
/// out of the processor's cache, which makes each slower to fill by a half.
const BULKY: usize = 1 << 20;

/// What the last call that ran out of time was waiting for.
#[derive(Clone, Copy, Debug)]
enum Want {
    /// A feed's subscriber to reach a position.
    Position(usize, u64),
    /// Room in a socket or a spool, of which there is no notice.
    Socket,
    Subscriber,
}

/// A subscriber that gets its messages through its spool, until there is room to connect to it.
struct Spooled {
    /// The subscriber's [file](crate::transport::shm::names::name::Name::file).
    file: String,
    lane: Lane,
}

pub struct ShmPublisher {
    feeds: Slab<Feed>,
    /// The keys of the feeds whose subscribers have not closed.
    live: Vec<usize>,
    spooled: Vec<Spooled>,
    /// When the door was last answered.
    swept: Tick,
    board: Board,
    history: History,
    pool: Pool,
    allocations: u32,
    wait_policy: WaitPolicy,
    recheck: Recheck,
    want: Want,
    /// The feed whose flag is up.
    raised: Option<usize>,
    /// Whether the directory may hold a subscriber that has no feed.
    knocked: bool,
    /// Connections whose offers could not be made yet. A new one for each try would fill the
    /// subscriber's queue.
    dialled: HashMap<String, Control>,
    options: Options,
    poller: Poller,
    /// The [key](crate::transport::shm::names::name::Name::key) of this publisher's name.
    key: u64,
    /// When it opened, on the monotonic clock.
    opened: u64,
    /// Whether the subscribers that were there first have been admitted.
    is_open: bool,
    /// A subscriber connects to this only to knock.
    listener: NamedSocket,
    roster: Members,
}

impl ShmPublisher {
    pub fn open(address: &Address) -> Result<Self> {
        let (roster, options) = (Members::of(address.name())?, address.options);
        let claim = roster.join(Role::Publisher)?;
        let poller = Poller::new()?;
        let listener = NamedSocket::open(claim, &poller, LISTENER)?;
        let mut fanout = Self {
            feeds: Slab::new(),
            live: Vec::new(),
            spooled: Vec::new(),
            swept: Tick::STALE,
            board: Board::new(&listener.claim.name, &options)?,
            history: History::default(),
            pool: Pool::new(&options),
            allocations: 0,
            wait_policy: WaitPolicy::new(options.wait),
            recheck: Recheck::default(),
            want: Want::Subscriber,
            raised: None,
            knocked: true,
            dialled: HashMap::new(),
            options,
            poller,
            key: listener.claim.name.key().unwrap_or(0),
            opened: monotonic(),
            is_open: false,
            listener,
            roster,
        };
        fanout.answer_door().inspect_err(|_| fanout.leave(true))?;
        fanout.is_open = true;
        Ok(fanout)
    }

    /// Readable when a [`sweep`](Self::sweep) has something to do.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// The hot path: publishes a message that fits a line, if nothing stands in the way.
    #[inline(always)]
    pub fn push_at_once(&mut self, tag: u8, payload: &[u8]) -> bool {
        if payload.len() > FIRST_LINE
            || self.swept != Tick::now()
            || !self.spooled.is_empty()
            || self.obstacle(0).is_some()
        {
            return false;
        }
        let words = words(payload);
        for &key in &self.live {
            self.feeds[key].push_inline(tag, payload.len(), &words);
        }
        self.board.add(MESSAGES, 1);
        true
    }

    fn count(&self) -> usize {
        self.live.len() + self.spooled.len()
    }

    pub fn leave(&mut self, is_clean: bool) {
        // Whoever has knocked is owed the history and the news of the close.
        self.listener.shut_down();
        self.knocked = true;
        let _ = self.answer_door();
        self.spooled.drain(..).for_each(|spooled| spooled.lane.close(is_clean));
        for (_, feed) in &self.feeds {
            if is_clean { feed.link.close(SENDER) } else { feed.link.control.hang_up() }
        }
    }

    fn push(&mut self, item: Item) {
        // Counting a reference waits for the store before it, so the lines are asked for together.
        self.live.iter().for_each(|&key| self.feeds[key].wheel.prefetch());
        for &key in &self.live {
            self.feeds[key].push(&item, &mut self.pool);
        }
        for Spooled { lane, .. } in &mut self.spooled {
            item.lend(|bytes| lane.push(item.tag, bytes));
        }
        self.board.add(MESSAGES, 1);
        if self.options.retain > 0 {
            self.history.push(item, self.options.retain);
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Chunk> {
        self.allocations = self.allocations.wrapping_add(1);
        let (now, due) =
            (Tick::now(), len >= BULKY || self.allocations.is_multiple_of(RECLAIM_EVERY));
        if let Some(chunk) = (!due).then(|| self.pool.reuse(len, now)).flatten() {
            return Ok(chunk);
        }
        self.feeds.iter().for_each(|(_, feed)| feed.prefetch_returns());
        self.feeds.iter_mut().for_each(|(_, feed)| feed.reclaim());
        self.pool.allocate(len, now)
    }

    /// A blocking subscriber that had no room for `len` bytes when last seen, and the position at
    /// which it will.
    #[inline(always)]
    fn obstacle(&self, len: usize) -> Option<(usize, u64)> {
        self.live.iter().find_map(|&key| {
            let feed = &self.feeds[key];
            let room = feed.blocks().then(|| feed.room_at(len))?;
            (room > feed.wheel.taken()).then_some((key, room))
        })
    }

    /// Waits until every blocking subscriber can take a message, so that all get it or none.
    fn make_way(
        &mut self,
        len: usize,
        chunk: Option<&Chunk>,
        deadline: &mut Deadline,
    ) -> Result<()> {
        self.check()?;
        let (mut swept, mut batches) = (false, true);
        loop {
            if let Some((key, room)) = self.obstacle(len) {
                if self.wait_for_room(key, room, std::mem::take(&mut batches), deadline)? {
                    continue;
                }
                self.want = Want::Position(key, room);
            } else if chunk.is_none_or(|chunk| self.introduce(chunk))
                && self.spooled.iter_mut().all(|spooled| spooled.lane.has_room(len))
            {
                return Ok(());
            } else if !deadline.passed() {
                self.sweep(Some(deadline.within(Wakeup::RETRY)))?;
                self.subscribers()?;
                continue;
            } else {
                self.want = Want::Socket;
            }
            // The subscriber that is in the way may have died.
            if std::mem::replace(&mut swept, true) {
                return Err(deadline.no_room());
            }
            self.subscribers()?;
        }
    }

    fn introduce(&mut self, chunk: &Chunk) -> bool {
        self.live.iter().all(|&key| {
            let feed = &mut self.feeds[key];
            !feed.blocks() || feed.introduce(chunk, &mut self.pool)
        })
    }

    /// Waits for a subscriber to reach `room`, or for any event. If it `batches`, it waits only a
    /// moment, and for more room than that. False once the time is up.
    fn wait_for_room(
        &mut self,
        key: usize,
        room: u64,
        batches: bool,
        deadline: &mut Deadline,
    ) -> Result<bool> {
        let feed = &mut self.feeds[key];
        let reached = feed.has_reached(room);
        if reached || deadline.passed() {
            return Ok(reached);
        }
        let batch = Some(feed.batch_at()).filter(|&batch| batches && batch > room);
        let position = batch.unwrap_or(room);
        if self.spin(key, position, deadline) {
            return Ok(true);
        }
        let timeout =
            if batch.is_some() { Some(deadline.within(BATCH_WAIT)) } else { deadline.left() };
        if !self.wait_policy.sleeps() {
            self.sweep(Some(Duration::ZERO))?;
        } else if !self.raise(key, position) {
            let timeout = self.recheck.cap(timeout);
            self.sweep(timeout)?;
        }
        self.lower();
        Ok(true)
    }

    fn spin(&mut self, key: usize, position: u64, deadline: &mut Deadline) -> bool {
        let reached = self.wait_policy.spin_for_room(
            &mut self.feeds[key],
            0,
            deadline,
            |feed| share_cpu(&feed.link.region, SENDER, RECEIVER),
            |feed| feed.has_reached(position).then_some(()),
        );
        reached.is_some()
    }

    /// Asks a subscriber for a bell at `position`. True if it is there already.
    fn raise(&mut self, key: usize, position: u64) -> bool {
        self.lower();
        let Some(feed) = self.feeds.get_mut(key) else { return true };
        let fence = feed.wake_flag.raise(position);
        self.recheck.note(fence);
        self.raised = Some(key);
        fence.then::<Region, _>(|| feed.has_reached(position))
    }

    fn lower(&mut self) {
        if let Some(feed) = self.raised.take().and_then(|key| self.feeds.get_mut(key)) {
            feed.wake_flag.lower();
        }
    }

    /// Once a tick: answers the door, drops the dead, and tidies the pool.
    fn check(&mut self) -> Result<()> {
        let now = Tick::now();
        if self.swept == now {
            return Ok(());
        }
        for (_, feed) in &mut self.feeds {
            feed.reclaim();
            share_cpu(&feed.link.region, SENDER, RECEIVER);
        }
        // While the name is missing, a new subscriber cannot say that it is there.
        self.knocked |= self.listener.keep_name_now(&self.poller)?;
        self.subscribers()?;
        let time = monotonic();
        self.live.iter().for_each(|&key| self.feeds[key].set_active(time));
        match self.live[..] {
            [only] => self.feeds[only].set_crowded(false),
            _ => self.note_crowding(),
        }
        // Segments that come and go would fill the socket of a subscriber that is not listening.
        if !self.live.iter().any(|&key| self.feeds[key].is_deaf()) {
            self.pool.trim(now);
        }
        self.pool.free_idle_pages(now);
        while let Some((_, serial)) = self.pool.next_dropped() {
            self.feeds.iter_mut().for_each(|(_, feed)| feed.drop_segment(serial));
        }
        self.feeds.iter_mut().for_each(|(_, feed)| feed.report_dropped());
        self.swept = now;
        Ok(())
    }

    /// Makes subscribers that share a CPU yield it, where spinning would keep the others from
    /// their messages.
    fn note_crowding(&self) {
        let mut seats: Vec<_> =
            self.live.iter().map(|&key| (self.feeds[key].seat(), key)).collect();
        seats.sort_unstable();
        for together in seats.chunk_by(|((a, _), _), ((b, _), _)| a == b) {
            let [((cpu, first), _), ((_, last), _)] = [together[0], together[together.len() - 1]];
            together
                .iter()
                .for_each(|&(_, key)| self.feeds[key].set_crowded(cpu != 0 && first != last));
        }
    }

    /// Waits up to `timeout` for the kernel to report bells, hang-ups, deaths and knocks.
    pub fn sweep(&mut self, timeout: Option<Duration>) -> Result<()> {
        let mut timeout = if self.knocked { Some(Duration::ZERO) } else { timeout };
        let mut is_at_door = false;
        // With more events than one wait takes, a knock could be among those left.
        loop {
            let whole = self.poller.wait(timeout)?;
            self.lower();
            while let Some(event) = self.poller.next_key() {
                is_at_door |= event == LISTENER;
                if let Some(feed) = self.feeds.get_mut(event / 2) {
                    feed.hear((&self.poller, event / 2));
                }
            }
            self.prune();
            if whole || is_at_door {
                break;
            }
            timeout = Some(Duration::ZERO);
        }
        let heard = if is_at_door { self.hear_door() } else { Ok(()) };
        heard.and_then(|()| self.answer_door()).inspect_err(|_| self.swept = Tick::STALE)
    }

    fn prune(&mut self) {
        self.feeds.retain(|_, feed| {
            feed.leave_if_broken();
            let ended = feed.link.control.is_gone();
            if ended {
                feed.link.control.unwatch(&self.poller);
                feed.link.control.hang_up();
                let _ = Members::is_live(&feed.name);
            }
            !ended
        });
        self.live.retain(|&key| self.feeds.get(key).is_some_and(|feed| !feed.left));
    }
}

impl Outgoing for ShmPublisher {
    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        _: &[BorrowedFd<'_>],
        mut deadline: Deadline,
    ) -> Result<()> {
        let len = payload.len();
        self.make_way(len, None, &mut deadline)?;
        let body = if len <= FIRST_LINE {
            Body::Inline(words(payload))
        } else {
            let mut chunk = self.allocate(len)?;
            chunk.bytes_mut()[..len].copy_from_slice(payload);
            self.make_way(len, Some(&chunk), &mut deadline)?;
            Body::Pooled(Arc::new(chunk))
        };
        self.push(Item { tag, len, body });
        Ok(())
    }

    fn loan(&mut self, len: usize) -> Result<Loan> {
        self.check()?;
        Ok(Loan::shared(self.allocate(len)?, len))
    }

    fn send_loan(&mut self, loan: &mut Loan, mut deadline: Deadline) -> Result<()> {
        let (tag, len) = (loan.tag, loan.len);
        let Some(chunk) = loan.chunk().filter(|chunk| len > FIRST_LINE && self.pool.owns(chunk))
        else {
            return self.send(tag, loan, &[], deadline);
        };
        self.make_way(len, Some(chunk), &mut deadline)?;
        if let Some(chunk) = loan.take_chunk() {
            self.push(Item { tag, len, body: Body::Pooled(Arc::new(chunk)) });
        }
        Ok(())
    }

    fn arm(&mut self) -> Option<Wakeup<'_>> {
        let limit = match self.want {
            Want::Position(key, position) => {
                (!self.raise(key, position)).then(|| self.recheck.cap(None))?
            }
            Want::Socket => Some(Wakeup::RETRY),
            Want::Subscriber => None,
        };
        // The next call then sweeps, which lowers the flag.
        self.swept = Tick::STALE;
        Some(Wakeup::on([self.poller.as_fd()]).within(limit))
    }

    fn close(&mut self) -> Result<()> {
        self.leave(true);
        Ok(())
    }

    fn abort(&mut self) {
        self.leave(false);
    }
}

impl Publishing for ShmPublisher {
    fn subscribers(&mut self) -> Result<usize> {
        self.knocked |= !self.spooled.is_empty();
        self.sweep(Some(Duration::ZERO))?;
        Ok(self.count())
    }

    fn wait_for_subscribers(&mut self, count: usize, mut deadline: Deadline) -> Result<()> {
        self.subscribers()?;
        while self.count() < count {
            self.want = Want::Subscriber;
            if deadline.passed() {
                let cause = format!("only {} of {count} subscribers came in time", self.count());
                return Err(Error::new(ErrorKind::TimedOut, cause));
            }
            self.sweep(deadline.left())?;
        }
        Ok(())
    }
}
