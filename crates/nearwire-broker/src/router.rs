//! The work queues: which request goes to which worker, and how each one ends.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

use nearwire_proactor::Bytes;

use crate::config::Limits;
use crate::job::{Job, Origin, PeerId};
use crate::worker::{Load, Worker};

const MAX_QUEUES: usize = 10_000;
pub const STOPPING: &str = "the broker is stopping";

/// A queue's name.
pub type Name = Rc<str>;
/// A reply, or the text of an error.
pub type Outcome = Result<Bytes, Bytes>;

/// What the engine is to do: send a worker a request, or send an outcome to its origin.
#[derive(Debug)]
pub enum Event {
    Assign(PeerId, Bytes),
    Finish(Origin, Outcome),
}

/// Holds back a client whose replies pile up. Its requests are set aside instead of being given to
/// a worker, so that the pile stops growing. Retries still run.
#[derive(Clone, Copy, PartialEq)]
pub struct Hold {
    /// The number of a request that must still run, because the replies wait behind it.
    pub except: Option<u64>,
}

/// The requests that are set aside for a client under a [`Hold`].
#[derive(Default)]
struct Held {
    except: Option<u64>,
    /// By serial number.
    jobs: BTreeMap<u64, Job>,
    bytes: usize,
}

#[derive(Default)]
pub struct Queue {
    /// By serial number.
    backlog: BTreeMap<u64, Job>,
    /// Requests whose worker died or hung. They go before the backlog.
    retries: VecDeque<Job>,
    /// The workers that have no request. The one that has been free longest is first.
    free: VecDeque<PeerId>,
    /// The workers that have requests and room for more. They take turns, while none is free.
    partial: VecDeque<PeerId>,
    pub bytes: usize,
    pub workers: usize,
    pub clients: usize,
}

#[derive(Default)]
pub struct Counts {
    pub accepted: u64,
    pub replied: u64,
    pub failed: u64,
    pub retried: u64,
    /// Dropped because their client had gone.
    pub abandoned: u64,
    pub cancelled: u64,
}

pub struct Router {
    limits: Limits,
    pub queues: HashMap<Name, Queue>,
    workers: HashMap<PeerId, (Name, Worker)>,
    /// The serial number of each [`Origin::Call`] that has not ended, by its client and number. A
    /// call that was cancelled while a worker had it is missing here.
    pub calls: HashMap<(PeerId, u64), u64>,
    held: HashMap<PeerId, Held>,
    events: VecDeque<Event>,
    is_draining: bool,
    /// The memory of every request that has not ended.
    pub bytes: usize,
    pub counts: Counts,
}

impl Held {
    fn remove(&mut self, chosen: impl Fn(&Job) -> bool) -> Vec<Job> {
        let gone = remove_from(&mut self.jobs, chosen);
        self.bytes -= gone.iter().map(Job::memory).sum::<usize>();
        gone
    }

    fn remove_one(&mut self, serial: u64) -> Option<Job> {
        self.jobs.remove(&serial).inspect(|job| self.bytes -= job.memory())
    }

    fn into_jobs(self) -> Vec<Job> {
        self.jobs.into_values().collect()
    }
}

fn remove_from(jobs: &mut BTreeMap<u64, Job>, chosen: impl Fn(&Job) -> bool) -> Vec<Job> {
    let serials: Vec<_> = jobs.values().filter(|job| chosen(job)).map(|job| job.serial).collect();
    serials.iter().filter_map(|serial| jobs.remove(serial)).collect()
}

impl Queue {
    pub fn waiting(&self) -> usize {
        self.backlog.len() + self.retries.len()
    }

    fn is_unused(&self) -> bool {
        self.workers + self.clients + self.waiting() == 0
    }

    fn remove(&mut self, chosen: impl Fn(&Job) -> bool) -> Vec<Job> {
        let (mut gone, kept): (Vec<_>, Vec<_>) = self.retries.drain(..).partition(&chosen);
        self.retries = kept.into();
        gone.extend(remove_from(&mut self.backlog, chosen));
        self.bytes -= gone.iter().map(Job::memory).sum::<usize>();
        gone
    }

    fn remove_one(&mut self, serial: u64) -> Option<Job> {
        let job = self.backlog.remove(&serial).or_else(|| {
            let index = self.retries.iter().position(|job| job.serial == serial)?;
            self.retries.remove(index)
        });
        job.inspect(|job| self.bytes -= job.memory())
    }

    /// The line in which workers with this load wait for a request.
    fn line(&mut self, load: Load) -> Option<&mut VecDeque<PeerId>> {
        match load {
            Load::Free => Some(&mut self.free),
            Load::Partial => Some(&mut self.partial),
            Load::Full => None,
        }
    }

    /// Takes a worker out of the line for `from`, and puts it at the end of the line for `to`.
    fn move_worker(&mut self, peer: PeerId, from: Load, to: Load) {
        if let Some(line) = self.line(from)
            && let Some(index) = line.iter().position(|&other| other == peer)
        {
            line.remove(index);
        }
        if let Some(line) = self.line(to) {
            line.push_back(peer);
        }
    }
}

impl Router {
    pub fn new(limits: Limits) -> Self {
        let (queues, workers, calls, held, events, counts) = Default::default();
        Self { limits, queues, workers, calls, held, events, is_draining: false, bytes: 0, counts }
    }

    /// The requests that it has are kept, even if they are over the new limits.
    pub fn set_limits(&mut self, limits: Limits, now: Instant) {
        self.limits = limits;
        let max_bytes = self.max_worker_bytes();
        for (&peer, (name, worker)) in &mut self.workers {
            let before = worker.load();
            worker.max_bytes = max_bytes;
            if let Some(queue) = self.queues.get_mut(name).filter(|_| worker.load() != before) {
                queue.move_worker(peer, before, worker.load());
            }
        }
        self.dispatch_all(now);
    }

    /// What a worker has not read yet is its backlog, which must not get it cut off.
    fn max_worker_bytes(&self) -> usize {
        self.limits.backlog.min(self.limits.total / 4)
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Finds or makes a queue. The caller must then add a peer or a request, or call
    /// [`remove_if_unused`](Self::remove_if_unused), since nothing else removes an empty queue.
    pub fn open(&mut self, name: &[u8]) -> Result<Name, &'static str> {
        let name = nearwire_wire::work::queue_name(name)?;
        if let Some((name, _)) = self.queues.get_key_value(name) {
            return Ok(name.clone());
        }
        if self.queues.len() >= MAX_QUEUES {
            return Err("the broker has 10,000 queues already");
        }
        Ok(self.queues.entry(name.into()).insert_entry(Queue::default()).key().clone())
    }

    /// Whether further requests for this queue must wait or be refused.
    pub fn is_full(&self, name: &str) -> bool {
        self.bytes >= self.limits.total / 2
            || self.queues.get(name).is_some_and(|queue| queue.bytes >= self.limits.queue_size)
    }

    pub fn add_client(&mut self, name: &Name) {
        self.queue(name).clients += 1;
    }

    /// Drops the client's requests that wait. Those that workers have are left to finish. Without
    /// `has_requests`, the search for either is saved.
    pub fn remove_client(&mut self, peer: PeerId, name: &Name, has_requests: bool) {
        let mut gone = self.held.remove(&peer).unwrap_or_default().into_jobs();
        let queue = self.queue(name);
        queue.clients -= 1;
        if has_requests {
            gone.extend(queue.remove(|job| job.client() == Some(peer)));
            // Use up their attempts, so that they are not tried again if their worker dies.
            let running = self.workers.values_mut().flat_map(|(_, worker)| worker.jobs());
            running
                .filter(|job| job.client() == Some(peer))
                .for_each(|job| job.attempts = usize::MAX);
        }
        gone.iter().for_each(|job| _ = self.release(job));
        self.counts.abandoned += gone.len() as u64;
        self.remove_if_unused(name);
    }

    /// Drops a call that waits. One that a worker has is left to finish, but it is not tried again,
    /// and has no [`Event::Finish`]. False if there is no such call.
    pub fn cancel(&mut self, peer: PeerId, number: u64, name: &Name) -> bool {
        let Some(serial) = self.calls.remove(&(peer, number)) else { return false };
        self.counts.cancelled += 1;
        let set_aside = self.held.get_mut(&peer).and_then(|held| held.remove_one(serial));
        if let Some(job) = set_aside.or_else(|| self.queue(name).remove_one(serial)) {
            self.release(&job);
        }
        true
    }

    /// The client with the most requests set aside, if such requests are what keeps every queue
    /// full. Cutting it off lets the other clients go on.
    pub fn largest_held(&self) -> Option<PeerId> {
        if self.bytes < self.limits.total / 2 {
            return None;
        }
        let (&peer, largest) = self.held.iter().max_by_key(|(_, held)| held.bytes)?;
        let set_aside: usize = self.held.values().map(|held| held.bytes).sum();
        (largest.bytes > 0 && set_aside >= self.limits.total / 4).then_some(peer)
    }

    /// Sets or lifts a client's hold, and queues the requests again that it no longer covers.
    pub fn hold(&mut self, peer: PeerId, name: &Name, hold: Option<Hold>, now: Instant) {
        let jobs = match hold {
            Some(Hold { except }) => {
                let held = self.held.entry(peer).or_default();
                held.except = except;
                held.remove(|job| except.is_some() && job.number() == except)
            }
            None => self.held.remove(&peer).unwrap_or_default().into_jobs(),
        };
        let queue = self.queue(name);
        queue.bytes += jobs.iter().map(Job::memory).sum::<usize>();
        queue.backlog.extend(jobs.into_iter().map(|job| (job.serial, job)));
        self.dispatch(name, now);
    }

    pub fn add_worker(&mut self, peer: PeerId, name: &Name, prefetch: usize, now: Instant) {
        let max_bytes = self.max_worker_bytes();
        self.workers.insert(peer, (name.clone(), Worker::new(prefetch, max_bytes)));
        let queue = self.queue(name);
        queue.workers += 1;
        queue.free.push_back(peer);
        self.dispatch(name, now);
    }

    /// Gives a worker no more requests. It may still answer those that it has.
    pub fn retire_worker(&mut self, peer: PeerId) {
        if let Some((name, worker)) = self.workers.get_mut(&peer)
            && let Some(queue) = self.queues.get_mut(name)
        {
            queue.move_worker(peer, worker.load(), Load::Full);
            worker.retire();
        }
    }

    pub fn remove_worker(&mut self, peer: PeerId, now: Instant) {
        self.retire_worker(peer);
        let Some((name, mut worker)) = self.workers.remove(&peer) else { return };
        self.queue(&name).workers -= 1;
        for job in worker.take_jobs(|_| true) {
            self.retry(&name, job, "its worker died", now);
        }
        self.dispatch(&name, now);
        self.remove_if_unused(&name);
    }

    pub fn submit(&mut self, name: &Name, origin: Origin, payload: Bytes, now: Instant) {
        self.counts.accepted += 1;
        let job = Job { origin, payload, serial: self.counts.accepted, attempts: 0, since: now };
        self.bytes += job.memory();
        if let Origin::Call { peer, number } = job.origin {
            self.calls.insert((peer, number), job.serial);
        }
        if self.is_draining {
            self.finish(job, Err(STOPPING.into()));
            return self.remove_if_unused(name);
        }
        let queue = self.queue(name);
        queue.bytes += job.memory();
        queue.backlog.insert(job.serial, job);
        self.dispatch(name, now);
    }

    /// Says which of its requests a worker's next answer is for.
    pub fn expect_answer(&mut self, peer: PeerId, id: u64) {
        if let Some((_, worker)) = self.workers.get_mut(&peer) {
            worker.answers_next = id;
        }
    }

    /// Takes a worker's reply or error. False if it had no such request.
    pub fn answer(&mut self, peer: PeerId, outcome: Outcome, now: Instant) -> bool {
        let Some((name, worker)) = self.workers.get_mut(&peer) else { return false };
        let before = worker.load();
        let Some(slot) = worker.answer() else { return false };
        let (name, after) = (name.clone(), worker.load());
        if after != before {
            self.queue(&name).move_worker(peer, before, after);
        }
        if let Some(job) = slot.job {
            self.finish(job, outcome);
        }
        self.dispatch(&name, now);
        true
    }

    /// Applies the age limit and the deadline.
    pub fn expire(&mut self, now: Instant) {
        if !self.limits.deadline.is_zero() {
            self.retry_late(now);
        }
        self.fail_old(now);
        self.queues.retain(|_, queue| !queue.is_unused());
    }

    /// Takes their requests from the workers that are past the deadline.
    fn retry_late(&mut self, now: Instant) {
        let deadline = self.limits.deadline;
        let mut late = Vec::new();
        for (name, worker) in self.workers.values_mut() {
            let jobs = worker.take_jobs(|job| now >= job.since + deadline);
            late.extend(jobs.map(|job| (name.clone(), job)));
        }
        late.sort_by_key(|(_, job)| job.serial);
        for (name, job) in late {
            self.retry(&name, job, &format!("its worker took over {deadline:?}"), now);
            self.dispatch(&name, now);
        }
    }

    /// Fails the requests that have waited too long for a worker.
    fn fail_old(&mut self, now: Instant) {
        let queue_age = self.limits.queue_age;
        let mut old = Vec::new();
        let is_old = |job: &Job| now >= job.since + queue_age;
        for queue in self.queues.values_mut() {
            let before = old.len();
            while queue.retries.front().is_some_and(is_old) {
                old.extend(queue.retries.pop_front());
            }
            while let Some(first) = queue.backlog.first_entry().filter(|first| is_old(first.get()))
            {
                old.push(first.remove());
            }
            queue.bytes -= old[before..].iter().map(Job::memory).sum::<usize>();
        }
        self.held.values_mut().for_each(|held| old.extend(held.remove(is_old)));
        old.sort_by_key(|job| job.serial);
        for job in old {
            let reason = format!("no worker took the request within {queue_age:?}");
            self.finish(job, Err(reason.into()));
        }
    }

    /// Refuses further requests, and fails those that no worker is left for.
    pub fn drain(&mut self, now: Instant) {
        self.is_draining = true;
        self.dispatch_all(now);
    }

    fn dispatch_all(&mut self, now: Instant) {
        let names: Vec<_> = self.queues.keys().cloned().collect();
        names.iter().for_each(|name| self.dispatch(name, now));
    }

    /// Fails every request.
    pub fn fail_all(&mut self) {
        let mut jobs: Vec<_> =
            self.queues.values_mut().flat_map(|queue| queue.remove(|_| true)).collect();
        self.held.values_mut().for_each(|held| jobs.extend(held.remove(|_| true)));
        self.workers.values_mut().for_each(|(_, worker)| jobs.extend(worker.take_jobs(|_| true)));
        jobs.into_iter().for_each(|job| self.finish(job, Err(STOPPING.into())));
    }

    /// Removes a queue that nothing uses.
    pub fn remove_if_unused(&mut self, name: &str) {
        if self.queues.get(name).is_some_and(Queue::is_unused) {
            self.queues.remove(name);
        }
    }

    fn queue(&mut self, name: &Name) -> &mut Queue {
        self.queues.entry(name.clone()).or_default()
    }

    /// Gives a queue's requests to the workers that have room.
    fn dispatch(&mut self, name: &str, now: Instant) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        if self.is_draining && queue.workers == 0 {
            let jobs = queue.remove(|_| true);
            return jobs.into_iter().for_each(|job| self.finish(job, Err(STOPPING.into())));
        }
        let is_last_attempt =
            |job: &Job| job.attempts > 0 && job.attempts + 1 >= self.limits.attempts;
        while let Some(&first) = queue.free.front().or(queue.partial.front()) {
            // A retry that suits none of these workers waits, and lets the backlog pass.
            let for_retry = queue.retries.front().and_then(|job| {
                let is_fit = |peer: &PeerId| {
                    let suits =
                        |(_, worker): &(_, Worker)| worker.suits_retry(job, is_last_attempt(job));
                    self.workers.get(peer).is_some_and(suits)
                };
                queue.free.iter().chain(&queue.partial).copied().find(is_fit)
            });
            let (peer, next) = match for_retry {
                Some(peer) => (peer, queue.retries.pop_front()),
                None => (first, queue.backlog.pop_first().map(|(_, job)| job)),
            };
            let Some(mut job) = next else { return };
            queue.bytes -= job.memory();
            let first_try = job.client().filter(|_| job.attempts == 0);
            let held = first_try.and_then(|client| self.held.get_mut(&client));
            if let Some(held) = held.filter(|held| held.except != job.number()) {
                held.bytes += job.memory();
                held.jobs.insert(job.serial, job);
                continue;
            }
            let (_, worker) = self.workers.get_mut(&peer).expect("a worker leaves its line first");
            let (before, is_last) = (worker.load(), is_last_attempt(&job));
            job.attempts += 1;
            job.since = now;
            self.events.push_back(Event::Assign(peer, job.payload.clone()));
            worker.assign(job, is_last);
            queue.move_worker(peer, before, worker.load());
        }
    }

    fn retry(&mut self, name: &Name, job: Job, why: &str, now: Instant) {
        if let Origin::Call { peer, number } = job.origin
            && !self.calls.contains_key(&(peer, number))
        {
            self.release(&job);
            return;
        }
        if job.attempts >= self.limits.attempts {
            let reason = format!("the request failed on attempt {0} of {0}: {why}", job.attempts);
            return self.finish(job, Err(reason.into()));
        }
        self.counts.retried += 1;
        let queue = self.queue(name);
        queue.bytes += job.memory();
        queue.retries.push_back(Job { since: now, ..job });
    }

    /// Forgets a request that has ended. False if it had been cancelled.
    fn release(&mut self, job: &Job) -> bool {
        self.bytes -= job.memory();
        let Origin::Call { peer, number } = job.origin else { return true };
        let was_wanted = self.calls.remove(&(peer, number)).is_some();
        if self.calls.capacity() > 8 * self.calls.len() + 4096 {
            self.calls.shrink_to(2 * self.calls.len());
        }
        was_wanted
    }

    fn finish(&mut self, job: Job, outcome: Outcome) {
        if !self.release(&job) {
            return;
        }
        match outcome {
            Ok(_) => self.counts.replied += 1,
            Err(_) => self.counts.failed += 1,
        }
        self.events.push_back(Event::Finish(job.origin, outcome));
    }
}
