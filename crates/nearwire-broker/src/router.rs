//! The work queues: which request goes to which worker, and how each one ends.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

use nearwire_proactor::Bytes;

use crate::config::Limits;

/// About how much memory a request takes beside its payload.
const OVERHEAD: usize = 160;
const MAX_QUEUES: usize = 10_000;
pub const STOPPING: &str = "the broker is stopping";

pub type PeerId = u64;
/// A queue's name.
pub type Name = Rc<str>;
/// A reply, or the text of an error.
pub type Outcome = Result<Bytes, Bytes>;

/// Who waits for a request's outcome.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    Client { peer: PeerId, number: u64 },
    Subject(Box<[u8]>),
}

/// What the engine is to do: send a worker a request, or send an outcome to its origin.
#[derive(Debug)]
pub enum Event {
    Assign(PeerId, Bytes),
    Finish(Origin, Outcome),
}

/// A request that has not ended.
struct Job {
    origin: Origin,
    payload: Bytes,
    serial: u64,
    attempts: usize,
    /// When it began to wait, or was given to its worker.
    since: Instant,
}

enum WorkerState {
    Free,
    Busy(Job),
    /// It still works on a request that has ended or gone to another. Its reply will be discarded.
    Late,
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
    jobs: Vec<Job>,
    bytes: usize,
}

#[derive(Default)]
pub struct Queue {
    /// By serial number.
    backlog: BTreeMap<u64, Job>,
    /// Requests whose worker died or hung. They go before the backlog.
    retries: VecDeque<Job>,
    /// The one that has been free longest is first.
    free: VecDeque<PeerId>,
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
}

pub struct Router {
    limits: Limits,
    pub queues: HashMap<Name, Queue>,
    workers: HashMap<PeerId, (Name, WorkerState)>,
    held: HashMap<PeerId, Held>,
    events: VecDeque<Event>,
    is_draining: bool,
    /// The memory of every request that has not ended.
    pub bytes: usize,
    pub counts: Counts,
}

impl Job {
    fn memory(&self) -> usize {
        let subject = if let Origin::Subject(subject) = &self.origin { subject.len() } else { 0 };
        OVERHEAD + subject + self.payload.len()
    }

    fn number(&self) -> Option<u64> {
        if let Origin::Client { number, .. } = self.origin { Some(number) } else { None }
    }

    fn client(&self) -> Option<PeerId> {
        if let Origin::Client { peer, .. } = self.origin { Some(peer) } else { None }
    }
}

impl Held {
    fn remove(&mut self, chosen: impl Fn(&Job) -> bool) -> Vec<Job> {
        let gone: Vec<_> = self.jobs.extract_if(.., |job| chosen(job)).collect();
        self.bytes -= gone.iter().map(Job::memory).sum::<usize>();
        gone
    }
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
        let serials: Vec<_> =
            self.backlog.values().filter(|job| chosen(job)).map(|job| job.serial).collect();
        gone.extend(serials.iter().filter_map(|serial| self.backlog.remove(serial)));
        self.bytes -= gone.iter().map(Job::memory).sum::<usize>();
        gone
    }
}

impl Router {
    pub fn new(limits: Limits) -> Self {
        let (queues, workers, held, events, counts) = Default::default();
        Self { limits, queues, workers, held, events, is_draining: false, bytes: 0, counts }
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
        let mut gone = self.held.remove(&peer).unwrap_or_default().jobs;
        let queue = self.queue(name);
        queue.clients -= 1;
        if has_requests {
            gone.extend(queue.remove(|job| job.client() == Some(peer)));
            // Use up their attempts, so that they are not tried again if their worker dies.
            let attempts = self.limits.attempts;
            for (_, state) in self.workers.values_mut() {
                match state {
                    WorkerState::Busy(job) if job.client() == Some(peer) => job.attempts = attempts,
                    _ => {}
                }
            }
        }
        self.bytes -= gone.iter().map(Job::memory).sum::<usize>();
        self.counts.abandoned += gone.len() as u64;
        self.remove_if_unused(name);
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
            None => self.held.remove(&peer).unwrap_or_default().jobs,
        };
        let queue = self.queue(name);
        queue.bytes += jobs.iter().map(Job::memory).sum::<usize>();
        queue.backlog.extend(jobs.into_iter().map(|job| (job.serial, job)));
        self.dispatch(name, now);
    }

    pub fn add_worker(&mut self, peer: PeerId, name: &Name, now: Instant) {
        self.workers.insert(peer, (name.clone(), WorkerState::Free));
        let queue = self.queue(name);
        queue.workers += 1;
        queue.free.push_back(peer);
        self.dispatch(name, now);
    }

    pub fn remove_worker(&mut self, peer: PeerId, now: Instant) {
        let Some((name, state)) = self.workers.remove(&peer) else { return };
        let queue = self.queue(&name);
        queue.workers -= 1;
        match state {
            WorkerState::Free => queue.free.retain(|&free| free != peer),
            WorkerState::Busy(job) => self.retry(&name, job, "its worker died", now),
            WorkerState::Late => {}
        }
        self.dispatch(&name, now);
        self.remove_if_unused(&name);
    }

    pub fn submit(&mut self, name: &Name, origin: Origin, payload: Bytes, now: Instant) {
        self.counts.accepted += 1;
        let job = Job { origin, payload, serial: self.counts.accepted, attempts: 0, since: now };
        self.bytes += job.memory();
        if self.is_draining {
            self.finish(job, Err(STOPPING.into()));
            return self.remove_if_unused(name);
        }
        let queue = self.queue(name);
        queue.bytes += job.memory();
        queue.backlog.insert(job.serial, job);
        self.dispatch(name, now);
    }

    /// Takes a worker's reply or error. False if it had no request.
    pub fn answer(&mut self, peer: PeerId, outcome: Outcome, now: Instant) -> bool {
        let Some((name, state)) = self.workers.get_mut(&peer) else { return false };
        let name = name.clone();
        match std::mem::replace(state, WorkerState::Free) {
            WorkerState::Free => return false,
            WorkerState::Busy(job) => self.finish(job, outcome),
            WorkerState::Late => {}
        }
        self.queue(&name).free.push_back(peer);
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
        for (name, state) in self.workers.values_mut() {
            if matches!(state, WorkerState::Busy(job) if now >= job.since + deadline)
                && let WorkerState::Busy(job) = std::mem::replace(state, WorkerState::Late)
            {
                late.push((name.clone(), job));
            }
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
        let names: Vec<_> = self.queues.keys().cloned().collect();
        names.iter().for_each(|name| self.dispatch(name, now));
    }

    /// Fails every request.
    pub fn fail_all(&mut self) {
        let mut jobs: Vec<_> =
            self.queues.values_mut().flat_map(|queue| queue.remove(|_| true)).collect();
        self.held.values_mut().for_each(|held| jobs.extend(held.remove(|_| true)));
        for (_, state) in
            self.workers.values_mut().filter(|(_, state)| matches!(state, WorkerState::Busy(_)))
        {
            if let WorkerState::Busy(job) = std::mem::replace(state, WorkerState::Late) {
                jobs.push(job);
            }
        }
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

    /// Gives a queue's requests to its free workers.
    fn dispatch(&mut self, name: &str, now: Instant) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        if self.is_draining && queue.workers == 0 {
            let jobs = queue.remove(|_| true);
            return jobs.into_iter().for_each(|job| self.finish(job, Err(STOPPING.into())));
        }
        while let Some(&worker) = queue.free.front() {
            let next = queue.retries.pop_front().or_else(|| Some(queue.backlog.pop_first()?.1));
            let Some(mut job) = next else { return };
            queue.bytes -= job.memory();
            let first_try = job.client().filter(|_| job.attempts == 0);
            let held = first_try.and_then(|client| self.held.get_mut(&client));
            if let Some(held) = held.filter(|held| held.except != job.number()) {
                held.bytes += job.memory();
                held.jobs.push(job);
                continue;
            }
            queue.free.pop_front();
            job.attempts += 1;
            job.since = now;
            self.events.push_back(Event::Assign(worker, job.payload.clone()));
            self.workers.entry(worker).and_modify(|(_, state)| *state = WorkerState::Busy(job));
        }
    }

    fn retry(&mut self, name: &Name, job: Job, why: &str, now: Instant) {
        if job.attempts >= self.limits.attempts {
            let reason = format!("the request failed on attempt {0} of {0}: {why}", job.attempts);
            return self.finish(job, Err(reason.into()));
        }
        self.counts.retried += 1;
        let queue = self.queue(name);
        queue.bytes += job.memory();
        queue.retries.push_back(Job { since: now, ..job });
    }

    fn finish(&mut self, job: Job, outcome: Outcome) {
        self.bytes -= job.memory();
        match outcome {
            Ok(_) => self.counts.replied += 1,
            Err(_) => self.counts.failed += 1,
        }
        self.events.push_back(Event::Finish(job.origin, outcome));
    }
}
