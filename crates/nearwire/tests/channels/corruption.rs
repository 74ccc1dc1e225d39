//! Peers that write nonsense.

use std::io::IoSlice;
use std::os::unix::fs::FileExt;

use nearwire::ErrorKind::*;
use nearwire::{Receiver, Sender, channel};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};

use crate::support::*;

/// Where the region's control words are: positions, flags, marks, returns and record headers.
fn control_word(random: &mut fastrand::Rng) -> usize {
    match random.u8(..4) {
        0 => random.choice([0, 128, 136, 144, 256, 384, 392, 400, 512]).unwrap(),
        1 => 4096 + 8 * random.usize(..8),
        2 => 12_288 + 64 * random.usize(..64),
        _ => 12_288 + 8 * random.usize(..512),
    }
}

#[test]
fn noise_over_the_control_words_gives_corrupt_or_wrong_bytes_and_never_a_crash() {
    in_own_process(|| {
        let memory = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
        let mut noticed = 0;
        for seed in 0..1500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut tx, mut rx) = channel("shm?capacity=4KiB&wait=sleep").unwrap();
            let region = shared_mappings()[0].start;
            // Whole words of noise never look valid. Single small bytes often do.
            let width = if seed % 2 == 0 { 8 } else { 1 };
            let (mut sent, mut received, mut errors) = (0, 0, Vec::new());
            for _ in 0..60 {
                let step = match random.u8(..16) {
                    0 => {
                        let noise = if width == 8 { random.u64(..) } else { random.u64(..8) };
                        let at = region + control_word(&mut random) + random.usize(..=8 - width);
                        memory.write_all_at(&noise.to_le_bytes()[..width], at as u64).unwrap();
                        Ok(())
                    }
                    1..9 => tx
                        .try_send(&vec![0; random.choice([0, 40, 200, 5000]).unwrap()])
                        .map(|()| sent += 1),
                    _ => rx
                        .try_recv()
                        .map(|message| received += message.map(|m| m.to_vec()).iter().count()),
                };
                errors.extend(step.err().map(|error| error.kind()).filter(|&kind| kind != Full));
            }
            drop(tx);
            while !errors.ends_with(&[Closed]) {
                match rx.recv_timeout(TIMEOUT) {
                    Ok(message) => received += [message.to_vec()].len(),
                    Err(error) => errors.push(error.kind()),
                }
                assert!(!errors.contains(&TimedOut), "seed {seed} hangs");
            }
            assert!(matches!(errors[0], Corrupt | Closed), "seed {seed}: {errors:?}");
            assert!(
                errors[0] == Corrupt || width == 1 || sent == received,
                "seed {seed} lost a message"
            );
            noticed += usize::from(errors[0] == Corrupt);
        }
        assert!(noticed > 300, "the noise hit only {noticed} times");
    });
}

fn socket_of(directory: &str) -> (std::os::fd::OwnedFd, SocketAddrUnix) {
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    (socket, SocketAddrUnix::new(format!("{directory}/a.sock")).unwrap())
}

fn in_own_directory(program: &Program) {
    let directory = tempfile::tempdir().unwrap();
    Process::start(
        program.command(directory.path().to_str().unwrap()).env("NEARWIRE_DIR", directory.path()),
    )
    .succeeds();
}

#[track_caller]
fn assert_names_both_versions(error: nearwire::Error) {
    assert_eq!(error.kind(), Incompatible);
    assert!(error.to_string().contains("layout version 77, and this side version 5"), "{error}");
}

#[test]
fn another_layout_version_is_named_by_either_side() {
    in_own_directory(&program(|directory| {
        let mut rx = Receiver::open("shm://a").unwrap();
        let (raw_peer, address) = socket_of(directory);
        net::connect(&raw_peer, &address).unwrap();
        net::send(&raw_peer, b"H\0\0\0\x4dand more", SendFlags::empty()).unwrap();
        assert_names_both_versions(rx.recv_timeout(TIMEOUT).unwrap_err());
        let mut answer = [0; 5];
        rustix::io::read(&raw_peer, &mut answer)
            .or_else(|_| rustix::io::read(&raw_peer, &mut answer))
            .unwrap();
        assert_eq!(&answer, b"V\0\0\0\x05");
        drop(rx);

        let (raw_peer, address) = socket_of(directory);
        net::bind(&raw_peer, &address).and_then(|()| net::listen(&raw_peer, 1)).unwrap();
        let mut tx = Sender::open("shm://a").unwrap();
        tx.send(b"").unwrap();
        let connection = net::accept(&raw_peer).unwrap();
        net::recv(&connection, &mut answer, RecvFlags::empty()).unwrap();
        assert_eq!(&answer, b"H\0\0\0\x05");
        net::send(&connection, b"V\0\0\0\x4d", SendFlags::empty()).unwrap();
        drop(connection);
        assert_names_both_versions(tx.drain().unwrap_err());
    }));
}

#[test]
fn a_caller_that_sends_nonsense_or_nothing_holds_nobody_up() {
    in_own_directory(&program(|directory| {
        let mut rx = Receiver::open("shm://a").unwrap();
        let mut tx = Sender::open("shm://a").unwrap();
        let call = || {
            let (raw_peer, address) = socket_of(directory);
            net::connect(&raw_peer, &address).map(|()| raw_peer).unwrap()
        };
        let _silent = call();
        let (pipe, _writer) = std::io::pipe().unwrap();
        let (odd_file, pipe) = (tempfile::tempfile().unwrap(), std::os::fd::AsFd::as_fd(&pipe));
        odd_file.set_len(100_000).unwrap();
        let hello = b"H\0\0\0\x05";
        for (bytes, fds) in [
            (b"GET /", vec![]),
            (hello, vec![]),
            (hello, vec![pipe]),
            (hello, vec![std::os::fd::AsFd::as_fd(&odd_file)]),
        ] {
            let mut space = [std::mem::MaybeUninit::uninit(); 64];
            let mut control = net::SendAncillaryBuffer::new(&mut space);
            control.push(net::SendAncillaryMessage::ScmRights(&fds));
            net::sendmsg(call(), &[IoSlice::new(bytes)], &mut control, SendFlags::empty()).unwrap();
            assert_eq!(failure(&mut rx), Corrupt);
            tx.send(b"still here").unwrap();
            assert_eq!(next(&mut rx), b"still here");
        }
    }));
}
