//! What became of each request in a client's queue, and the memory of the large ones.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use slab::Slab;

use super::queue::{Queue, State};
use crate::address::options::Options;
use crate::error::{Error, Result};
use crate::memory::layout::queue::{SLOTS, WAITING, WITHDRAWN};
use crate::memory::layout::{MOST_CALLS, kind};
use crate::memory::pool::Chunk;
use crate::transport::calls::Answers;

/// No large request is added while those that no server has taken hold this many bytes.
const MOST_WAITING_BYTES: usize = 64 << 20;

/// A request that has no answer yet, or whose memory a server still holds.
struct Request {
    position: u64,
    /// `None` once it has its answer.
    call: Option<u64>,
    /// [`WAITING`] until its taker is known.
    taker: u32,
    /// The number of its lease, and its memory.
    pooled: Option<(usize, Chunk)>,
}

pub struct Requests {
    pub queue: Queue,
    /// The position of the next request.
    position: u64,
    /// The takers of all requests before this position are known, so their slots are free.
    known: u64,
    /// In the order of their positions.
    all: VecDeque<Request>,
    /// How many of those have no answer.
    open: usize,
    /// For each lease, the position of its request.
    leases: Slab<u64>,
    /// The memory of requests whose server was cut off, and may still be reading it.
    abandoned: Vec<Chunk>,
    /// What each request's kind gets added.
    flags: u8,
}

impl Requests {
    /// It also gives the queue's file.
    pub fn new(options: &Options) -> Result<(OwnedFd, Self)> {
        let (file, queue) = Queue::create(options)?;
        let flags = if options.stamp { kind::STAMPED } else { 0 };
        let (all, leases, abandoned) = (VecDeque::new(), Slab::new(), Vec::new());
        Ok((file, Self { queue, position: 0, known: 0, all, open: 0, leases, abandoned, flags }))
    }

    #[inline]
    pub fn open(&self) -> usize {
        self.open
    }

    /// False if every request is known to have a taker. It does not read the queue.
    #[inline]
    pub fn may_have_waiting(&self) -> bool {
        self.known < self.position
    }

    /// Whether another request may be added.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        let has_slot = |this: &Self| this.position - this.known < SLOTS;
        if self.open < MOST_CALLS && has_slot(self) && self.leases.is_empty() {
            return true;
        }
        self.note_takers();
        let waiting = self.all.iter().rev().take_while(|request| request.position >= self.known);
        let chunks = waiting.flat_map(|request| &request.pooled);
        let bytes: usize = chunks.map(|(_, chunk)| chunk.bytes().len()).sum();
        self.open < MOST_CALLS && has_slot(self) && bytes < MOST_WAITING_BYTES
    }

    /// Publishes a request that fits a slot, and gives its position.
    #[inline]
    pub fn add_short(&mut self, call: u64, bytes: &[u8]) -> u64 {
        self.queue.publish(self.position, kind::PLAIN | self.flags, bytes);
        self.note(call, None)
    }

    /// Publishes a request that is the first `len` bytes of a chunk, and gives its position.
    pub fn add_pooled(&mut self, call: u64, chunk: Chunk, len: usize) -> u64 {
        let lease = self.leases.insert(self.position);
        let words = [chunk.segment_info().serial as usize, chunk.offset(), len, lease];
        let words = words.map(|word| (word as u64).to_ne_bytes());
        self.queue.publish(self.position, kind::POOLED | self.flags, words.as_flattened());
        self.note(call, Some((lease, chunk)))
    }

    #[inline]
    fn note(&mut self, call: u64, pooled: Option<(usize, Chunk)>) -> u64 {
        let position = self.position;
        self.all.push_back(Request { position, call: Some(call), taker: WAITING, pooled });
        self.open += 1;
        self.position += 1;
        position
    }

    #[inline]
    fn index_of(&self, position: u64) -> Option<usize> {
        match self.all.front() {
            Some(first) if first.position == position => Some(0),
            _ => self.all.binary_search_by_key(&position, |request| request.position).ok(),
        }
    }

    /// Reads from the queue who has taken which request. Servers take them in order.
    pub fn note_takers(&mut self) {
        let start = self.all.partition_point(|request| request.position < self.known);
        for request in self.all.range_mut(start..).filter(|request| request.taker == WAITING) {
            request.taker = match self.queue.state(request.position) {
                State::Waiting => {
                    self.known = request.position;
                    return;
                }
                State::Taken { taker } => taker,
                // A server has written over the slot, so nobody will answer.
                State::Unwritten | State::Overwritten { .. } => WITHDRAWN,
            };
        }
        self.known = self.position;
    }

    /// Notes that a server has answered a request, and gives its call. `None` if it had none to answer.
    #[inline]
    pub fn answered(&mut self, position: u64, taker: u32) -> Option<u64> {
        let index = self.index_of(position)?;
        let request = &mut self.all[index];
        let call = request.call.take_if(|_| [WAITING, taker].contains(&request.taker))?;
        request.taker = taker;
        if request.pooled.is_none() {
            self.all.remove(index);
        }
        self.open -= 1;
        if self.open == 0 {
            self.known = self.position;
        }
        Some(call)
    }

    /// Frees the memory of a request that its server has dropped. False if there is no such lease.
    pub fn release(&mut self, lease: usize) -> bool {
        let index = self.leases.try_remove(lease).and_then(|position| self.index_of(position));
        let Some(index) = index else { return false };
        self.all[index].pooled = None;
        if self.all[index].call.is_none() {
            self.all.remove(index);
        }
        true
    }

    /// Takes a call's request back, unless a server has it.
    pub fn withdraw(&mut self, call: u64) {
        let Some(index) = self.all.iter().rposition(|request| request.call == Some(call)) else {
            return;
        };
        if self.queue.claim(self.all[index].position, WITHDRAWN)
            && let Some(request) = self.all.remove(index)
        {
            self.open -= 1;
            request.pooled.iter().for_each(|&(lease, _)| _ = self.leases.remove(lease));
            self.note_takers();
        }
    }

    /// Takes back every request that no server has, and fails its call.
    pub fn fail_waiting(&mut self, why: &Error, answers: &mut Answers) {
        for request in self.all.iter().filter(|request| request.taker == WAITING) {
            self.queue.claim(request.position, WITHDRAWN);
        }
        self.fail_taken(|taker| taker == WITHDRAWN, true, || why.clone(), answers);
    }

    /// Fails the calls of the takers that are lost. If those `have_left`, it frees what they held.
    pub fn fail_taken(
        &mut self,
        is_lost: impl Fn(u32) -> bool,
        have_left: bool,
        why: impl Fn() -> Error,
        answers: &mut Answers,
    ) {
        self.note_takers();
        self.all.retain_mut(|request| {
            let is_kept = request.taker == WAITING || !is_lost(request.taker);
            if !is_kept {
                self.open -= usize::from(request.call.is_some());
                answers.extend(request.call.map(|call| (call, Err(why()))));
                if let Some((lease, chunk)) = request.pooled.take() {
                    self.leases.remove(lease);
                    self.abandoned.extend((!have_left).then_some(chunk));
                }
            }
            is_kept
        });
    }
}
