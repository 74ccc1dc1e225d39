//! Threads for work that may wait for a disk, so that no serving thread does.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;
use std::time::Duration;

/// A longer queue is cleared of work that nobody waits for, as piles up while a disk hangs.
const LONG_QUEUE: usize = 1024;
/// A thread ends after this long without work.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

static FILES: Helpers = Helpers::new(256);
/// Listings take much CPU time, and wait for one another. So they have a few threads of their own.
static LISTINGS: Helpers = Helpers::new(8);

struct Helpers {
    pool: Mutex<Pool>,
    has_work: Condvar,
    /// Further work waits its turn.
    max_threads: usize,
}

impl Helpers {
    const fn new(max_threads: usize) -> Self {
        let pool = Pool {
            queue: VecDeque::new(),
            clear_at: LONG_QUEUE,
            threads: 0,
            idle: 0,
            is_rousing: false,
        };
        Self { pool: Mutex::new(pool), has_work: Condvar::new(), max_threads }
    }
}

struct Pool {
    queue: VecDeque<Work>,
    /// The length at which the queue is next cleared.
    clear_at: usize,
    threads: usize,
    idle: usize,
    /// A thread has been woken or started, and has not looked at the queue yet. It rouses the next
    /// if it leaves work there, so a burst of short jobs needs few threads.
    is_rousing: bool,
}

struct Work {
    run: Box<dyn FnOnce() + Send>,
    /// Its job's result, if it has a job.
    result: Option<Weak<dyn Send + Sync>>,
}

/// The result of work on a helper thread. Work that has not begun when this is dropped is skipped.
pub struct Job<T>(Arc<Mutex<Option<T>>>);

impl<T: Send + 'static> Job<T> {
    /// `waker` is woken once the result is there. Without one, the work is done here and now.
    pub fn start(waker: Option<Waker>, work: impl FnOnce() -> T + Send + 'static) -> Self {
        Self::start_on(&FILES, waker, work)
    }

    /// Like [`start`](Self::start), for work that may list a directory.
    pub fn start_listing(waker: Option<Waker>, work: impl FnOnce() -> T + Send + 'static) -> Self {
        Self::start_on(&LISTINGS, waker, work)
    }

    fn start_on(
        helpers: &'static Helpers,
        waker: Option<Waker>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Self {
        let Some(waker) = waker else { return Self(Arc::new(Mutex::new(Some(work())))) };
        let slot = Arc::new(Mutex::new(None));
        let wanted = Arc::downgrade(&slot);
        let run = Box::new(move || {
            if let Some(slot) = wanted.upgrade() {
                let result = work();
                *lock(&slot) = Some(result);
                drop(slot);
                waker.wake();
            }
        });
        enqueue(helpers, Work { run, result: Some(Arc::downgrade(&slot) as Weak<_>) });
        Self(slot)
    }

    /// Gives the result once.
    pub fn take(&self) -> Option<T> {
        lock(&self.0).take()
    }
}

/// Has a helper thread do `work`. If the system allows no thread at all, the caller does it.
pub fn spawn(work: impl FnOnce() + Send + 'static) {
    enqueue(&FILES, Work { run: Box::new(work), result: None });
}

fn enqueue(helpers: &'static Helpers, work: Work) {
    let mut pool = lock(&helpers.pool);
    let abandoned = pool.take_abandoned();
    pool.queue.push_back(work);
    pool.rouse(helpers);
    let own = if pool.threads == 0 { pool.queue.pop_back() } else { None };
    // Dropping work can close a file, which queues more work. So the lock goes first.
    drop(pool);
    drop(abandoned);
    own.into_iter().for_each(|work| (work.run)());
}

/// Locks data that a panic cannot leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    /// Takes the work of dropped jobs out of a queue that has grown long.
    fn take_abandoned(&mut self) -> VecDeque<Work> {
        if self.queue.len() < self.clear_at {
            return VecDeque::new();
        }
        let is_abandoned =
            |work: &Work| work.result.as_ref().is_some_and(|it| it.strong_count() == 0);
        let (abandoned, wanted) =
            std::mem::take(&mut self.queue).into_iter().partition(is_abandoned);
        self.queue = wanted;
        self.clear_at = LONG_QUEUE.max(2 * self.queue.len());
        abandoned
    }

    /// Sees to it that a thread is on its way to any work in the queue.
    fn rouse(&mut self, helpers: &'static Helpers) {
        if self.is_rousing || self.queue.is_empty() {
            return;
        }
        let start =
            || std::thread::Builder::new().name("disk".into()).spawn(move || help(helpers)).is_ok();
        if self.idle > 0 {
            helpers.has_work.notify_one();
            self.is_rousing = true;
        } else if self.threads < helpers.max_threads && start() {
            self.threads += 1;
            self.is_rousing = true;
        }
    }
}

fn help(helpers: &'static Helpers) {
    let mut pool = lock(&helpers.pool);
    let mut has_timed_out = false;
    loop {
        pool.is_rousing = false;
        while let Some(work) = pool.queue.pop_front() {
            pool.rouse(helpers);
            drop(pool);
            (work.run)();
            pool = lock(&helpers.pool);
            has_timed_out = false;
        }
        if has_timed_out {
            pool.threads -= 1;
            return;
        }
        pool.idle += 1;
        let waited = helpers.has_work.wait_timeout(pool, IDLE_TIMEOUT);
        let (guard, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        (pool, has_timed_out) = (guard, wait.timed_out());
        pool.idle -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn any_number_of_listings_hold_up_no_file() {
        let (gate, (tx, rx)) = (Arc::new(Mutex::new(())), mpsc::channel());
        let _closed = lock(&gate);
        let list = |gate: Arc<Mutex<()>>| {
            Job::start_listing(Some(Waker::noop().clone()), move || drop(lock(&gate)))
        };
        let _listings: Vec<_> = (0..300).map(|_| list(Arc::clone(&gate))).collect();
        spawn(move || _ = tx.send(()));
        rx.recv_timeout(Duration::from_secs(60)).unwrap();
    }

    #[test]
    fn work_that_waits_holds_up_no_other() {
        const JOBS: usize = 20;
        // The second round finds the threads of the first idle.
        for _ in 0..2 {
            let (all_begun, (tx, rx)) = (Arc::new(Barrier::new(JOBS)), mpsc::channel());
            for _ in 0..JOBS {
                let (all_begun, tx) = (Arc::clone(&all_begun), tx.clone());
                spawn(move || _ = tx.send(all_begun.wait()));
            }
            (0..JOBS).for_each(|_| _ = rx.recv_timeout(Duration::from_secs(60)).unwrap());
        }
    }
}
