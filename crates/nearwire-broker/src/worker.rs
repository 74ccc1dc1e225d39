//! The requests that one worker has been sent and has not answered.

use std::collections::VecDeque;

use crate::job::Job;

/// Whether a worker can take another request.
#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    /// It has no request.
    Free,
    /// It has requests, and room for more.
    Partial,
    Full,
}

/// A request that a worker owes an answer to.
pub struct Slot {
    id: u64,
    /// The request's serial number and memory, which outlast `job`.
    serial: u64,
    bytes: usize,
    /// `None` once the request has ended or gone to another worker. Its answer is then discarded.
    pub job: Option<Job>,
}

pub struct Worker {
    /// How many requests it takes at once.
    prefetch: usize,
    /// It gets no further request while those that it has add up to this.
    pub max_bytes: usize,
    bytes: usize,
    /// In the order of their ids.
    slots: VecDeque<Slot>,
    next_id: u64,
    /// The id of the request that its next answer is for.
    pub answers_next: u64,
    /// The id of the one request that has been retried and is on its last attempt, if it has one.
    last_attempt: Option<u64>,
}

impl Worker {
    pub fn new(prefetch: usize, max_bytes: usize) -> Self {
        Self {
            prefetch,
            max_bytes,
            bytes: 0,
            slots: VecDeque::new(),
            next_id: 0,
            answers_next: 0,
            last_attempt: None,
        }
    }

    pub fn load(&self) -> Load {
        match self.slots.len() {
            len if len >= self.prefetch => Load::Full,
            0 => Load::Free,
            _ if self.bytes >= self.max_bytes => Load::Full,
            _ => Load::Partial,
        }
    }

    /// Makes it full for good.
    pub fn retire(&mut self) {
        self.prefetch = 0;
    }

    /// Whether it may be given a request that is tried again.
    ///
    /// Not if it is the worker that hangs on that request. Nor does it get two last attempts: a
    /// request that kills its workers would take the same others along until those failed too.
    pub fn suits_retry(&self, job: &Job, is_last_attempt: bool) -> bool {
        let has_it = || self.slots.iter().any(|slot| slot.serial == job.serial);
        !(is_last_attempt && self.last_attempt.is_some() || has_it())
    }

    pub fn assign(&mut self, job: Job, is_last_attempt: bool) {
        let (id, bytes) = (self.next_id, job.memory());
        if is_last_attempt {
            self.last_attempt = Some(id);
        }
        self.next_id += 1;
        self.bytes += bytes;
        self.slots.push_back(Slot { id, serial: job.serial, bytes, job: Some(job) });
    }

    /// Frees the slot that an answer is for. `None` if it owes no answer with that id.
    pub fn answer(&mut self) -> Option<Slot> {
        let id = self.answers_next;
        let index = self.slots.binary_search_by_key(&id, |slot| slot.id).ok()?;
        let slot = self.slots.remove(index)?;
        self.answers_next = id + 1;
        self.bytes -= slot.bytes;
        self.last_attempt.take_if(|last| *last == id);
        Some(slot)
    }

    pub fn jobs(&mut self) -> impl Iterator<Item = &mut Job> {
        self.slots.iter_mut().filter_map(|slot| slot.job.as_mut())
    }

    /// Takes the chosen requests away, oldest first. Their slots stay in use until it answers.
    pub fn take_jobs(&mut self, chosen: impl Fn(&Job) -> bool) -> impl Iterator<Item = Job> {
        self.slots.iter_mut().filter_map(move |slot| slot.job.take_if(|job| chosen(job)))
    }
}
