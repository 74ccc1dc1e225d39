//! Which thread admits a publisher's new subscribers.
//!
//! Usually the sending thread does, in the first send of a timer tick. That stalls the send, so with
//! `?reserve` a thread of the publisher's own connects to them, and hands the finished subscriptions
//! over. The subscriber's `open` waits for that, and so still gets all that is published after it.
//!
//! That wait has a limit, since the publisher may be stopped. So the thread holds a *lease* that is
//! shorter, and renews it each time that it has admitted everybody. Without a valid lease the sending
//! thread does the work itself. It also does for what is rare: errors, spools and a removed name.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nearwire_sys::clock::monotonic;
use nearwire_sys::event::EventFd;

use super::discovery::Discovery;
use super::fan_out::FanOut;
use super::subscription::{Reserved, Subscription};
use crate::address::Address;
use crate::error::{Doing, Error, Result};
use crate::transport::shm::names::name::LOCK;
use crate::transport::shm::names::socket::LISTENER;
use crate::transport::shm::names::statistics::Counters;
use crate::transport::shm::topic::background::{Background, Stop};
use crate::transport::shm::topic::members::ADMISSION_WAIT;
use crate::wait::poller::Poller;

const LEASE: Duration = ADMISSION_WAIT.saturating_sub(Duration::from_millis(100));
const RENEW_EVERY: Duration = Duration::from_millis(200);
/// The most subscriptions that are on their way between the two threads, in each direction.
const MOST_IN_TRANSIT: usize = 64;

pub struct Admission {
    discovery: Arc<Mutex<Discovery>>,
    thread: Option<Thread>,
}

/// The sending thread's side of the admitting thread.
struct Thread {
    background: Background,
    shared: Arc<Shared>,
    /// The mutex is never locked. It only makes the publisher `Sync`.
    arrivals: Mutex<Receiver<Subscription>>,
    /// Subscriptions to free, which takes too long for a send.
    departures: SyncSender<Subscription>,
    /// The publisher's lock file, and its [`stamp`] when the sending thread last had the discovery.
    lock_file: (PathBuf, Option<Stamp>),
}

struct Shared {
    /// Watches the publisher's socket.
    poller: Poller,
    /// When the lease ends, on the monotonic clock.
    lease: AtomicU64,
    /// How many arrivals have not been taken.
    arriving: AtomicUsize,
    /// Set when there are arrivals or the lease was given up. The fan-out's poller watches it.
    notice: EventFd,
    /// Why the name could not be kept. The listener says that only once.
    lost_name: Mutex<Option<Error>>,
}

type Stamp = (u64, i64, i64);

/// What changes when a file is removed, also if it has been put back since.
fn stamp(path: &Path) -> Option<Stamp> {
    let found = std::fs::symlink_metadata(path).ok()?;
    Some((found.ino(), found.ctime(), found.ctime_nsec()))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Admission {
    /// Joins the topic, and admits the subscribers that are there.
    pub fn open(address: &Address) -> Result<(Self, FanOut)> {
        let options = &address.options;
        let own_poller = (options.reserve > 0).then(Poller::new).transpose()?;
        let poller = Poller::new()?;
        let mut discovery = Discovery::join(address, own_poller.as_ref().unwrap_or(&poller))?;
        let counters = Counters::new(&discovery.listener.claim.name, options)?;
        let mut fan_out = FanOut::new(poller, counters, options)?;
        if let Some(segment) = fan_out.store.pool.reserved_chunk().map(|it| it.segment_info()) {
            let file = fan_out.store.pool.share_file(segment.id).map(|fd| fd.try_clone_to_owned());
            let file = file.transpose().doing("copy a descriptor")?;
            discovery.reserved = file.map(|file| Reserved { segment, file });
        }
        let mut admission = Self { discovery: Arc::new(Mutex::new(discovery)), thread: None };
        let scanned = lock(&admission.discovery).scan(&mut fan_out);
        let started = scanned.and_then(|()| {
            own_poller.map_or(Ok(()), |poller| admission.start_thread(poller, &fan_out))
        });
        if let Err(error) = started {
            let _ = admission.close(&mut fan_out);
            fan_out.leave(true);
            return Err(error);
        }
        Ok((admission, fan_out))
    }

    fn start_thread(&mut self, poller: Poller, fan_out: &FanOut) -> Result<()> {
        let notice = EventFd::new()?;
        fan_out.poller.add(&notice, LISTENER)?;
        let (lease, arriving, lost_name) = Default::default();
        let shared = Arc::new(Shared { poller, lease, arriving, notice, lost_name });
        let (arrive, arrivals) = sync_channel(MOST_IN_TRANSIT);
        let (departures, departed) = sync_channel(MOST_IN_TRANSIT);
        let discovery = Arc::clone(&self.discovery);
        let worker = Worker { discovery, shared: Arc::clone(&shared), arrive, departed };
        let path = lock(&self.discovery).listener.claim.name.path(LOCK);
        let lock_file = (path.clone(), stamp(&path));
        // The first lease is taken here, so that the first send need not wait for the thread.
        worker.renew_lease();
        let background = Background::start("nearwire-admit", move |stop| worker.run(&stop))?;
        self.thread =
            Some(Thread { background, shared, arrivals: arrivals.into(), departures, lock_file });
        Ok(())
    }

    /// Puts the name back if it was deleted. While it is missing, a new subscriber cannot say that it
    /// is there.
    pub fn keep_name(&mut self, fan_out: &FanOut) -> Result<()> {
        let Some(Thread { shared, lock_file: (path, seen), .. }) = &mut self.thread else {
            return lock(&self.discovery).keep_name_now(&fan_out.poller);
        };
        // Only a change is worth waiting for the thread, which may be putting the name back.
        let now = stamp(path);
        if now == *seen {
            return Ok(());
        }
        let mut discovery = lock(&self.discovery);
        discovery.keep_name_now(&shared.poller)?;
        *seen = now;
        if discovery.must_scan {
            shared.lease.store(0, Relaxed);
        }
        Ok(())
    }

    /// Whether [`admit`](Self::admit) has work that the fan-out's poller will not report.
    pub fn is_due(&self) -> bool {
        self.thread.is_none() && lock(&self.discovery).must_scan
    }

    /// Adds every new subscriber to the fan-out. `is_notified` says that its poller has reported
    /// [`LISTENER`]. With `retries_spooled`, those that are spooled are offered a ring again.
    pub fn admit(
        &mut self,
        fan_out: &mut FanOut,
        is_notified: bool,
        retries_spooled: bool,
    ) -> Result<()> {
        let mut discovery;
        if let Some(thread) = &mut self.thread {
            if is_notified {
                thread.shared.notice.take();
            }
            // The lease is read first, because all whom it covers have arrived by then.
            if monotonic() < thread.shared.lease.load(Acquire) && fan_out.spooled.is_empty() {
                return thread.take_arrivals(fan_out, |failed| lock(&self.discovery).retry(failed));
            }
            discovery = lock(&self.discovery);
            // The thread may have renewed it meanwhile, and it must not outlast a scan that fails here.
            thread.shared.lease.store(0, Relaxed);
            thread.take_arrivals(fan_out, |failed| discovery.retry(failed))?;
            lock(&thread.shared.lost_name).take().map_or(Ok(()), Err)?;
            discovery.accept(drop)?;
        } else {
            discovery = lock(&self.discovery);
            if is_notified {
                discovery.keep_name(&fan_out.poller)?;
                discovery.accept(drop)?;
            }
        }
        discovery.must_scan |= retries_spooled && !fan_out.spooled.is_empty();
        discovery.scan(fan_out)
    }

    /// Frees a subscription whose subscriber has gone.
    pub fn forget(&self, subscription: Subscription) {
        let left = match &self.thread {
            Some(thread) => thread.departures.try_send(subscription),
            None => Err(TrySendError::Full(subscription)),
        };
        if let Err(TrySendError::Full(left) | TrySendError::Disconnected(left)) = left {
            lock(&self.discovery).forget(left);
        }
    }

    /// Admits the subscribers that have opened by now, and refuses any more.
    pub fn close(&mut self, fan_out: &mut FanOut) -> Result<()> {
        let taken = self.thread.take().map_or(Ok(()), |mut thread| {
            thread.background.stop();
            thread.take_arrivals(fan_out, drop)
        });
        let mut discovery = lock(&self.discovery);
        discovery.listener.shut_down();
        discovery.must_scan = true;
        taken.and(discovery.scan(fan_out))
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        // Only a forked child's copy has not been closed. The fork may have come in the middle of the
        // thread's use of a channel, whose drop would then wait for that for ever.
        std::mem::forget(self.thread.take());
    }
}

impl Thread {
    /// Adds the arrivals to the fan-out. It stops at one that cannot be watched, and gives it to `failed`.
    fn take_arrivals(
        &mut self,
        fan_out: &mut FanOut,
        failed: impl FnOnce(Subscription),
    ) -> Result<()> {
        let arrivals = self.arrivals.get_mut().unwrap_or_else(PoisonError::into_inner);
        for mut subscription in arrivals.try_iter() {
            self.shared.arriving.fetch_sub(1, Release);
            if let Err(error) = fan_out.watch(&mut subscription) {
                failed(subscription);
                self.shared.lease.store(0, Relaxed);
                return Err(error);
            }
            fan_out.add(subscription);
        }
        Ok(())
    }
}

/// What the admitting thread has.
struct Worker {
    discovery: Arc<Mutex<Discovery>>,
    shared: Arc<Shared>,
    arrive: SyncSender<Subscription>,
    departed: Receiver<Subscription>,
}

impl Worker {
    fn run(&self, stop: &Stop) {
        // After a failure the socket may stay readable until the sending thread has dealt with it.
        let mut events = Some(self.shared.poller.as_fd());
        while stop.sleep(events, Some(RENEW_EVERY)) {
            events = self.renew_lease().then(|| self.shared.poller.as_fd());
        }
    }

    /// False if it had to give the lease up.
    fn renew_lease(&self) -> bool {
        let Shared { lease, notice, .. } = &*self.shared;
        let (mut discovery, start) = (lock(&self.discovery), monotonic());
        self.departed.try_iter().for_each(|subscription| discovery.forget(subscription));
        // A subscriber's `open` returns when its connection is closed, which is after the store.
        let mut waiting = Vec::new();
        let has_all = self.admit_all(&mut discovery, |socket| waiting.push(socket));
        lease.store(if has_all { start + LEASE.as_nanos() as u64 } else { 0 }, Release);
        if !has_all {
            notice.set();
        }
        has_all
    }

    fn admit_all(&self, discovery: &mut Discovery, accepted: impl FnMut(OwnedFd)) -> bool {
        let Shared { poller, arriving, notice, lost_name, .. } = &*self.shared;
        if let Err(error) = discovery.keep_name(poller).and(discovery.keep_name_now(poller)) {
            *lock(lost_name) = Some(error);
        }
        let has_room = || arriving.load(Acquire) < MOST_IN_TRANSIT;
        let hand_over = |subscription| {
            arriving.fetch_add(1, Relaxed);
            // There is room, and the receiver lives until this thread has ended.
            let _ = self.arrive.try_send(subscription);
            notice.set();
        };
        discovery.accept(accepted).is_ok()
            && discovery.connect_all(has_room, hand_over).unwrap_or(false)
            && lock(lost_name).is_none()
    }
}
