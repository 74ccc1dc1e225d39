//! Runs the real ring and wake-up flags over loom's memory, in every order that the C++ model
//! allows. That model is weaker than both x86-64 and aarch64.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use super::buffer::{Reader, Writer, hides_record, written};
use super::wake_flag::WakeFlag;
use crate::memory::layout::{FIRST_LINE, Header, LINE, RECEIVER, RING, SENDER, kind};
use crate::memory::region::{Access, SharedMemory};

/// loom's threads take turns on one real thread, so plain cells hold the bytes.
#[derive(Clone)]
pub struct Model(Rc<Cells>);

pub struct Cells {
    /// The control words, and the first word of each line.
    words: BTreeMap<usize, AtomicU64>,
    /// One for each line. loom reports any two accesses to its payload that are not ordered.
    guards: Vec<loom::cell::UnsafeCell<()>>,
    bytes: Vec<UnsafeCell<u8>>,
}

impl Model {
    fn new(lines: usize) -> Self {
        let control = [SENDER.position, SENDER.flag, RECEIVER.position, RECEIVER.flag];
        let words = control.into_iter().chain((0..lines).map(|line| RING + line * LINE));
        Self::with_words(lines, words)
    }

    pub fn with_words(lines: usize, words: impl Iterator<Item = usize>) -> Self {
        Self(Rc::new(Cells {
            words: words.map(|at| (at, AtomicU64::new(0))).collect(),
            guards: (0..lines).map(|_| loom::cell::UnsafeCell::new(())).collect(),
            bytes: (0..lines * LINE).map(|_| UnsafeCell::new(0)).collect(),
        }))
    }
}

impl SharedMemory for Model {
    type View<'a> = &'a Cells;

    fn view(&self) -> &Cells {
        &self.0
    }

    fn fence(order: Ordering) {
        fence(order);
    }

    // loom has no membarrier. `Region` gives the argument that this pair acts as two fences.
    fn light_fence() {
        LIGHT_FENCES.get().then(|| fence(SeqCst));
    }

    fn heavy_fence() {
        fence(SeqCst);
    }
}

thread_local! {
    /// Off where no side promises a heavy fence, so that the plain fences have to do the work.
    static LIGHT_FENCES: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl Cells {
    fn guards(&self, at: usize, len: usize) -> &[loom::cell::UnsafeCell<()>] {
        &self.guards[(at - RING) / LINE..(at - RING + len).div_ceil(LINE)]
    }
}

impl Access for &Cells {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.words[&at].load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.words[&at].store(value, order);
    }

    fn compare_exchange(&self, at: usize, old: u64, new: u64) -> bool {
        self.words[&at].compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    unsafe fn write(&self, at: usize, bytes: &[u8]) {
        self.guards(at, bytes.len()).iter().for_each(|guard| guard.with_mut(|_| ()));
        for (cell, &byte) in self.bytes[at - RING..].iter().zip(bytes) {
            // SAFETY: the guards have just shown that nothing else uses these bytes.
            unsafe { *cell.get() = byte };
        }
        for (index, &word) in bytes.as_chunks().0.iter().enumerate() {
            if let Some(first) = self.words.get(&(at + index * 8)) {
                first.store(u64::from_ne_bytes(word), Relaxed);
            }
        }
    }

    unsafe fn bytes(&self, at: usize, len: usize) -> &[u8] {
        self.guards(at, len).iter().for_each(|guard| guard.with(|_| ()));
        // SAFETY: a cell of a byte is a byte, and the caller rules out writes.
        unsafe { std::slice::from_raw_parts(self.bytes[at - RING..][..len].as_ptr().cast(), len) }
    }
}

/// Counts wake-ups as the socket would. If one is lost, a thread sleeps for ever and loom says so.
#[derive(Clone)]
struct Socket(Rc<(loom::sync::Mutex<usize>, loom::sync::Condvar)>);

impl Socket {
    fn new() -> Self {
        Self(Rc::new((loom::sync::Mutex::new(0), loom::sync::Condvar::new())))
    }

    fn wake(&self) {
        *self.0.0.lock().unwrap() += 1;
        self.0.1.notify_one();
    }

    fn sleep(&self) {
        let mut wakeups = self.0.0.lock().unwrap();
        while *wakeups == 0 {
            wakeups = self.0.1.wait(wakeups).unwrap();
        }
        *wakeups -= 1;
    }
}

pub fn explore(run: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(run);
}

/// Sends `messages` through a ring of `lines` lines, with both sides sleeping when they must.
fn check(lines: usize, busy: bool, messages: Vec<Vec<u8>>) {
    explore(move || {
        LIGHT_FENCES.set(busy);
        let (memory, data, room) = (Model::new(lines), Socket::new(), Socket::new());
        let flag = |own, peer| {
            let mut flag = WakeFlag::new(memory.clone(), own, peer, busy);
            busy.then(|| flag.make_busy());
            flag
        };
        let sender = {
            let (mut ring, mut flag) = (Writer::new(memory.clone()), flag(SENDER, RECEIVER));
            let (messages, data, room) = (messages.clone(), data.clone(), room.clone());
            thread::spawn(move || {
                for message in messages {
                    while !ring.has_room(message.len()) {
                        let wanted = ring.room_at(message.len());
                        if flag.raise(wanted).then::<Model, _>(|| ring.refresh()).unwrap() < wanted
                        {
                            room.sleep();
                        }
                        flag.lower();
                    }
                    if flag.must_wake(ring.push(kind::PLAIN, 7, &message).unwrap()) {
                        data.wake();
                    }
                }
            })
        };
        let (mut ring, mut flag) = (Reader::new(memory.clone()), flag(RECEIVER, SENDER));
        let mut received = Vec::new();
        while received.len() < messages.len() {
            if let Some(record) = ring.peek().unwrap() {
                if record.header().kind() != kind::SKIP {
                    assert_eq!((record.header().kind(), record.header().tag()), (kind::PLAIN, 7));
                    received.push(record.payload().to_vec());
                }
                if flag.must_wake(record.take()) {
                    room.wake();
                }
            } else {
                if !flag.raise(ring.position() + 1).then::<Model, _>(|| ring.has_record()) {
                    data.sleep();
                }
                flag.lower();
            }
        }
        assert_eq!(received, messages);
        sender.join().unwrap();
        assert!(written(&memory.view()) == ring.position() && !ring.has_record());
    });
}

fn numbered(lens: &[usize]) -> Vec<Vec<u8>> {
    lens.iter().zip(1..).map(|(&len, number)| vec![number; len]).collect()
}

#[test]
fn no_wake_up_is_lost_in_either_direction() {
    check(2, false, numbered(&[8, 8, 8]));
}

#[test]
fn no_wake_up_is_lost_when_a_busy_side_goes_to_sleep() {
    check(2, true, numbered(&[8, 8, 8]));
}

#[test]
fn a_record_that_skips_the_end_of_the_ring_arrives_whole() {
    check(4, false, numbered(&[8, 64, 64]));
}

#[test]
fn old_payload_never_passes_for_a_header() {
    // The first message's second line holds what the next lap's header there would be.
    let forged = Header::new(3 * LINE as u64, kind::PLAIN, 9, 8).0.to_ne_bytes();
    check(2, false, vec![[&[1; FIRST_LINE][..], &forged].concat(), vec![2; 8], vec![3; 8]]);
}

#[test]
fn a_healthy_ring_is_never_taken_for_damaged() {
    loom::model(|| {
        let memory = Model::new(2);
        let mut writer = Writer::new(memory.clone());
        let sender = thread::spawn(move || writer.push(kind::PLAIN, 0, &[1; 8]));
        let reader = Reader::new(memory.clone());
        assert!(!hides_record(&memory.view(), reader.position(), || reader.has_record()));
        sender.join().unwrap();
    });
}
