//! The memory that a pool shares with one worker, beside their channel.
//!
//! ```text
//! offset  written by  holds
//!      0  both        the one ticket that the worker may claim next
//!     64  worker      the ticket of the first result in the log
//!     72  worker      the log's count of results, its length, and whether any result is a pickle
//!    128  worker      the log: for each result, the opcodes that push it onto a pickle's stack
//! ```
//!
//! The worker claims a ticket by compare-and-swap, and the pool revokes all that it has sent by moving
//! the word past them. So each task is either started or taken back, never both.
//!
//! A batch's results are logged one by one, and sent together. If the worker dies or is slow in
//! between, the pool reads them here. The log starts anew only after a claim, and otherwise only
//! grows, so once the pool has revoked, the results that it has not been sent stay as they are.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use nearwire_sys::mapping::Mapping;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};

use crate::interpreter::plain_pickle::{LONGEST, PROTOCOL, PlainPickler, opcode};
use crate::interpreter::threads;

const NEXT_TICKET: usize = 0;
const FIRST_LOGGED: usize = 64;
const LOG_STATE: usize = 72;
const LOG: usize = 128;
const SIZE: usize = 128 << 10;
/// The most bytes that one result adds to the log.
const LONGEST_ENTRY: usize = LONGEST + 9;

#[derive(Clone, Copy, Default)]
struct LogState {
    count: u32,
    len: usize,
    has_pickles: bool,
}

impl LogState {
    fn to_word(self) -> u64 {
        u64::from(self.count) << 32 | (self.len as u64) << 1 | u64::from(self.has_pickles)
    }

    fn from_word(word: u64) -> Self {
        let len = (word as u32 as usize >> 1).min(SIZE - LOG);
        Self { count: (word >> 32) as u32, len, has_pickles: word & 1 != 0 }
    }
}

#[pyclass(frozen, name = "_Board", module = "nearwire._native")]
pub struct Board {
    mapping: Mapping,
    last_claimed: AtomicU64,
}

impl Board {
    #[inline]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the offsets are aligned, `at` checks the bounds, and the mapping lives with `self`.
        unsafe { AtomicU64::from_ptr(self.mapping.at(at, 8).cast()) }
    }

    /// Writes behind the end of the log. The caller publishes the new state.
    #[inline]
    fn append(&self, log: &mut LogState, bytes: &[u8]) {
        let to = self.mapping.at(LOG + log.len, bytes.len());
        // SAFETY: `at` has checked the range, and nobody reads it before the state says so.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        log.len += bytes.len();
    }
}

/// Unlike `call1` under the stable ABI, it makes no tuple.
#[inline]
fn call_with_one<'py>(
    function: &Bound<'py, PyAny>,
    argument: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let end = std::ptr::null_mut::<ffi::PyObject>();
    // SAFETY: both objects are alive, the arguments end in null, and the result is new or null.
    unsafe {
        let result = ffi::PyObject_CallFunctionObjArgs(function.as_ptr(), argument.as_ptr(), end);
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}

#[pymethods]
impl Board {
    /// Maps a memfd, which it first makes long enough. The caller keeps the descriptor.
    #[new]
    fn new(fd: RawFd) -> PyResult<Self> {
        // SAFETY: the caller keeps the descriptor open during this call.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        nearwire_sys::file::reserve(file, SIZE).map_err(std::io::Error::from)?;
        let mapping = Mapping::new(Some(file), SIZE, true).map_err(std::io::Error::from)?;
        Ok(Self { mapping, last_claimed: 0.into() })
    }

    fn is_claimable(&self, ticket: u64) -> bool {
        self.word(NEXT_TICKET).load(Acquire) == ticket
    }

    /// False if the ticket has been revoked.
    #[inline]
    fn claim(&self, ticket: u64) -> bool {
        let claimed = self.word(NEXT_TICKET).compare_exchange(ticket, ticket + 1, AcqRel, Acquire);
        claimed.inspect(|_| self.last_claimed.store(ticket, Relaxed)).is_ok()
    }

    #[getter]
    fn last_claimed(&self) -> u64 {
        self.last_claimed.load(Relaxed)
    }

    /// Revokes every ticket before `next`, and gives the first that had not been claimed.
    fn revoke(&self, next: u64) -> u64 {
        self.word(NEXT_TICKET).swap(next, AcqRel)
    }

    /// Calls `function` for the items from `index` on, and logs the results. The first item's `ticket`
    /// must be claimed, and it claims the others.
    ///
    /// It stops at the end, at a revoked ticket, when the log is full, or at an exception. `pack` gives
    /// the parts of a result that is not plain, and it also stops to return those if they are large.
    fn run<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        is_starred: bool,
        items: &Bound<'py, PyList>,
        index: usize,
        ticket: u64,
        pack: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyList>>> {
        threads::allow_exit();
        let (mut log, mut pickler) = (LogState::default(), PlainPickler::new());
        self.word(LOG_STATE).store(log.to_word(), Release);
        self.word(FIRST_LOGGED).store(ticket, Release);
        for item in items.iter().skip(index) {
            let is_full = LOG + log.len + LONGEST_ENTRY > SIZE;
            if log.count > 0 && (is_full || !self.claim(ticket + u64::from(log.count))) {
                break;
            }
            let result = match is_starred {
                true => function.call1(item.cast::<PyTuple>()?)?,
                false => call_with_one(function, &item)?,
            };
            if let Some(opcodes) = pickler.encode(&result) {
                self.append(&mut log, opcodes);
            } else {
                let parts = pack.call1((result,))?.cast_into::<PyList>()?;
                let pickle = parts.get_item(0)?.cast_into::<PyBytes>()?;
                let pickle = pickle.as_bytes();
                if parts.len() > 1 || pickle.len() > LONGEST {
                    return Ok(Some(parts));
                }
                // No plain value is a bytearray, so that type marks a pickle.
                self.append(&mut log, &[opcode::BYTEARRAY8]);
                self.append(&mut log, &(pickle.len() as u64).to_le_bytes());
                self.append(&mut log, pickle);
                log.has_pickles = true;
            }
            log.count += 1;
            self.word(LOG_STATE).store(log.to_word(), Release);
        }
        Ok(None)
    }

    /// If the log has the result of `ticket`: its first ticket, its count, and a pickle of the list of
    /// results and of whether any of them is a pickle in turn.
    fn read_log<'py>(
        &self,
        py: Python<'py>,
        ticket: u64,
    ) -> PyResult<Option<(u64, u32, Bound<'py, PyBytes>)>> {
        let first = self.word(FIRST_LOGGED).load(Acquire);
        let log = LogState::from_word(self.word(LOG_STATE).load(Acquire));
        let is_same_log = self.word(FIRST_LOGGED).load(Acquire) == first;
        if !is_same_log || !(first..first + u64::from(log.count)).contains(&ticket) {
            return Ok(None);
        }
        let start = [opcode::PROTO, PROTOCOL, opcode::MARK, opcode::MARK];
        let has_pickles = if log.has_pickles { opcode::NEWTRUE } else { opcode::NEWFALSE };
        let end = [opcode::LIST, has_pickles, opcode::TUPLE, opcode::STOP];
        // SAFETY: `at` checks the range, which the worker has published and does not write again.
        let entries = unsafe { std::slice::from_raw_parts(self.mapping.at(LOG, log.len), log.len) };
        Ok(Some((first, log.count, PyBytes::new(py, &[&start, entries, &end].concat()))))
    }
}
