//! Kernels that are old, and sandboxes that lack a call.
#![allow(unsafe_code)]

use std::mem::offset_of;

use nearwire::ErrorKind::*;
use nearwire::channel;

use crate::support::*;

/// Runs `test` on a thread on which `SIOCOUTQ` fails, as it does in gVisor. Other calls of `ioctl`
/// must go on working, so strace cannot do this.
fn without_counts<T: Send>(test: impl FnOnce() -> T + Send) -> T {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data};
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let expect_or_skip = |value: u32, steps: u8| step(BPF_JMP | BPF_JEQ, value, steps);
    let mut filter = [
        load(offset_of!(seccomp_data, nr)),
        expect_or_skip(libc::SYS_ioctl as u32, 3),
        load(offset_of!(seccomp_data, args) + size_of::<u64>()),
        expect_or_skip(libc::TIOCOUTQ as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOPROTOOPT as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filtered = || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        rustix::thread::set_no_new_privs(true).unwrap();
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: the kernel only reads the program, and the steps that it points to.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
        test()
    };
    std::thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

#[test]
fn without_a_count_of_output_drain_says_why_not_and_the_channel_goes_on() {
    without_counts(|| {
        for scheme in ["tcp", "unix", "seqpacket", "dgram", "udp"] {
            let (mut tx, mut rx) = channel(scheme).unwrap();
            tx.send(b"before").unwrap();
            let error = tx.drain().unwrap_err();
            assert_eq!(error.kind(), Unsupported, "{error}");
            assert!(error.to_string().contains("SIOCOUTQ"), "{error}");
            tx.send(b"after").unwrap();
            tx.close().unwrap();
            assert_eq!([next(&mut rx), next(&mut rx)], [&b"before"[..], b"after"]);
            assert_ended(&mut rx);
        }
        let (mut tx, mut rx) = channel("shm").unwrap();
        tx.send(b"counted").unwrap();
        next(&mut rx);
        tx.drain().unwrap();
    });
}

#[test]
fn without_a_count_of_output_a_close_still_reports_what_the_receiver_left() {
    for scheme in ["tcp", "unix", "seqpacket"] {
        let (mut tx, rx) = channel(scheme).unwrap();
        tx.send(b"untaken").unwrap();
        // A sender may be unable to find out, so the receiver's close says so too.
        assert_eq!(kind(without_counts(|| rx.close())), Closed, "{scheme}");
        assert_eq!(kind(without_counts(|| tx.close())), Closed, "{scheme}");
    }
}

#[test]
fn without_a_count_of_output_a_tcp_close_waits_for_the_other_machine() {
    without_counts(|| {
        for is_read in [true, false] {
            let (mut tx, mut rx) = channel("tcp").unwrap();
            let count = (0..).take_while(|_| tx.try_send(&[1; 5000]).is_ok()).count();
            if is_read {
                let closing = std::thread::spawn(|| tx.close());
                (0..count).for_each(|_| assert!(next(&mut rx) == [1; 5000]));
                closing.join().unwrap().unwrap();
            } else {
                assert_eq!(kind(nearwire::embed::without_waiting(|| tx.close())), TimedOut);
            }
        }
    });
}

#[test]
fn without_a_count_of_output_an_abort_adds_no_byte_to_a_raw_tcp_stream() {
    without_counts(|| {
        let (tx, mut rx) = channel("tcp?framing=none").unwrap();
        tx.abort();
        let error = rx.recv_timeout(TIMEOUT).unwrap_err();
        assert!(error.kind() == PeerLost && error.to_string().contains("reset"), "{error}");
    });
}

#[test]
fn a_call_that_the_kernel_lacks_is_unsupported() {
    let opener = program(|_| {
        let error = channel("shm").unwrap_err();
        assert!(error.kind() == Unsupported && error.to_string().contains("sandbox"), "{error}");
    });
    Process::start(&mut opener.wrapped(&refusing("memfd_create", "ENOSYS"), "")).succeeds();
}

#[test]
fn a_kernel_is_refused_only_if_it_has_an_old_number_and_lacks_pidfds() {
    let opener = program(|_| match channel("shm") {
        Ok(_) => say("opened"),
        Err(error) => say(format_args!("{:?} {error}", error.kind())),
    });
    let outcome = |wrapper: &[&str]| Process::start(&mut opener.wrapped(wrapper, "")).hear();
    let (old_number, no_pidfds) = (["setarch", "--uname-2.6"], refusing("pidfd_open", "ENOSYS"));
    assert_eq!(outcome(&old_number), "opened");
    assert_eq!(outcome(&no_pidfds), "opened");
    let refusal = outcome(&[&old_number[..], &no_pidfds].concat());
    assert!(refusal.starts_with("Unsupported"), "{refusal}");
    assert!(refusal.contains("needs Linux 5.3 or later, and this is 2.6."), "{refusal}");
}

#[test]
fn a_reset_that_is_reported_again_and_again_ends_the_connection() {
    let receiver = program(|_| {
        let (_tx, mut rx) = channel("seqpacket").unwrap();
        assert_eq!(failure(&mut rx), Closed);
    });
    Process::start(&mut receiver.wrapped(&refusing("recvmsg", "ECONNRESET"), "")).succeeds();
}
