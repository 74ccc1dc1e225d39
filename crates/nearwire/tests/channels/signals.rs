//! Signals, both those that the program handles and those that it must never get.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use nearwire::ErrorKind::*;
use nearwire::{Scheme, channel};

use crate::support::*;

static HANDLED: AtomicUsize = AtomicUsize::new(0);
static THREAD: AtomicUsize = AtomicUsize::new(0);

/// Counts the signal, and now and then forks a child that leaves at once.
extern "C" fn handle(_: libc::c_int) {
    // SAFETY: these calls are all allowed in a handler, and errno is put back.
    unsafe {
        let errno = *libc::__errno_location();
        if libc::pthread_self() as usize != THREAD.load(Ordering::Relaxed) {
            libc::pthread_kill(THREAD.load(Ordering::Relaxed) as _, libc::SIGUSR1);
        } else if HANDLED.fetch_add(1, Ordering::Relaxed).is_multiple_of(16)
            && libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) == 0
        {
            libc::_exit(0);
        }
        *libc::__errno_location() = errno;
    }
}

#[test]
fn signals_and_forks_lose_nothing_and_leave_a_timeout_alone() {
    let size = |n: usize| n * n % 90_000;
    let victim = program(|_| {
        // SAFETY: the handler is fit for signals. Without SA_RESTART it interrupts every call.
        unsafe {
            THREAD.store(libc::pthread_self() as usize, Ordering::Relaxed);
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
            libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        }
        let (mut tx, mut rx) = nearwire::parent().unwrap();
        tx.send(b"ready").unwrap();
        // The signals do not stop, so a timeout that started again with each would never end.
        while HANDLED.load(Ordering::Relaxed) < 50 {
            let (start, timeout) = (Instant::now(), Duration::from_millis(200));
            assert_eq!(kind(rx.recv_timeout(timeout)), TimedOut);
            assert!(start.elapsed() >= timeout);
        }
        (0..1000).for_each(|n| tx.send(&pattern(n, size(n))).unwrap());
        (0..1000).for_each(|n| assert!(next(&mut rx) == pattern(n, size(n))));
        tx.send(b"done").unwrap();
        wait_to_proceed();
    });
    let chunked = schemes(|can| can.options.contains(&"chunk"))
        .into_iter()
        .map(|scheme| format!("{scheme}?chunk"));
    let whole = schemes(|can| can.max_message > 1 << 20).into_iter();
    for address in whole.chain(["shm?wait=sleep", "shm?wait=spin"]).map(String::from).chain(chunked)
    {
        let (child, mut tx, mut rx) = nearwire::spawn(victim.command(""), address).unwrap();
        let mut victim = Process::new(child);
        assert_eq!(next(&mut rx), b"ready");
        let peer = std::thread::spawn(move || {
            (0..1000).for_each(|n| assert!(next(&mut rx) == pattern(n, size(n))));
            (0..1000).for_each(|n| tx.send(&pattern(n, size(n))).unwrap());
            assert_eq!(next(&mut rx), b"done");
        });
        until(|| {
            victim.signal(rustix::process::Signal::USR1);
            peer.is_finished().then_some(())
        });
        peer.join().unwrap();
        victim.proceed();
        victim.succeeds();
    }
}

fn send_to_closed_receivers() {
    // SAFETY: this puts back the default, which Rust's runtime had changed to ignore.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    for scheme in schemes(|can| can.tells_close) {
        for size in [1, 1 << 20] {
            let (mut tx, mut rx) = channel(scheme).unwrap();
            let size = size.min(tx.max_message());
            let receiver = std::thread::spawn(move || next(&mut rx));
            let error = std::iter::repeat_with(|| tx.send(&vec![0; size])).find_map(Result::err);
            assert_eq!(error.unwrap().kind(), Closed);
            receiver.join().unwrap();
        }
    }
}

#[test]
fn sigpipe_is_never_raised() {
    in_own_process(send_to_closed_receivers);
}

#[test]
fn sigpipe_is_never_raised_on_a_kernel_without_rwf_nosignal() {
    let sender = program(|_| send_to_closed_receivers());
    Process::start(&mut sender.wrapped(&refusing("pwritev2", "EOPNOTSUPP"), "")).succeeds();
}

#[test]
fn no_handler_is_installed_and_no_thread_is_started() {
    in_own_process(|| {
        let state = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let wanted = |line: &&str| {
                ["Threads", "SigCgt", "SigIgn", "SigBlk"].iter().any(|key| line.starts_with(key))
            };
            status.lines().filter(wanted).collect::<String>()
        };
        let before = state();
        let channels =
            Scheme::ALL.iter().map(|scheme| channel(scheme.capabilities().name).unwrap());
        for (mut tx, mut rx) in channels {
            tx.send(&[0; 8000]).unwrap();
            rx.recv().unwrap();
            assert_eq!(state(), before);
        }
    });
}

#[test]
fn a_stream_that_watches_its_peer_can_still_be_interrupted() {
    /// A timeout gives the same error, so only the question shows that the call was stopped.
    fn assert_is_stopped<T: std::fmt::Debug>(call: impl FnOnce() -> std::io::Result<T>) {
        let mut was_asked = false;
        let should_stop = || {
            was_asked = true;
            true
        };
        let error = nearwire::embed::interruptible(should_stop, call).unwrap_err();
        assert_eq!((error.kind(), was_asked), (std::io::ErrorKind::TimedOut, true));
    }

    for scheme in ["shm", "pipe", "dgram"] {
        let (tx, rx) = channel(scheme).unwrap();
        let mut reader = nearwire::io::Reader::new(rx).unwrap();
        reader.watch(std::os::unix::process::parent_id()).unwrap();
        reader.set_timeout(Some(TIMEOUT));
        assert_is_stopped(|| reader.read(&mut [0]));

        let mut writer = nearwire::io::Writer::new(tx).unwrap();
        writer.watch(std::os::unix::process::parent_id()).unwrap();
        writer.set_timeout(Some(TIMEOUT));
        assert_is_stopped(|| (0..1 << 16).try_for_each(|_| writer.write_all(&[0; 1 << 16])));
        drop(reader);
    }
}
