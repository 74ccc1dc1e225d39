//! Cancelling and dropping.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::*;

/// Bytes that hold a count for as long as they live.
fn counted(len: usize, count: &Arc<()>) -> Bytes {
    struct Counted(Vec<u8>, #[expect(dead_code)] Arc<()>);
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Counted(vec![7; len], count.clone()))
}

/// A socket that takes no more.
fn full() -> (Fd, UnixStream) {
    let (socket, peer) = unix_pair();
    while rustix::io::write(&socket, &[0; 4096]).is_ok() {}
    (socket, peer)
}

pub fn a_cancelled_read_gives_its_buffer_back_and_takes_nothing(options: Options) {
    run(&options, async |io| {
        for started in [false, true] {
            let (socket, mut peer) = tcp_pair();
            let read = io.submit(Op::read(&socket, b"kept".into(), 9));
            if started {
                io.sleep(Duration::from_millis(1)).await;
            }
            read.cancel();
            let done = read.await;
            assert!(
                done.is_cancelled() && matches!(done, Done::Read(_, bytes) if bytes == b"kept")
            );
            peer.write_all(b"later").unwrap();
            assert_eq!(io.read(&socket, 9).await.unwrap(), b"later");
        }
    });
}

pub fn cancelling_at_random_loses_no_byte(options: Options) {
    let mut proactor = Proactor::with(&options.buffers(2, 512)).unwrap();
    let ((recorder, io), (socket, mut peer)) = (Recorder::on(&mut proactor), tcp_pair());
    let sent = noise(300_000);
    let sender = std::thread::spawn({
        let sent = sent.clone();
        move || sent.chunks(100).for_each(|part| peer.write_all(part).unwrap())
    });
    let (mut random, mut all) = (fastrand::Rng::with_seed(1), Vec::<u8>::new());
    while all.len() < sent.len() {
        let form = random.u64(0..3);
        let ops = [Op::receive_each(&socket), Op::receive(&socket), Op::read(&socket, vec![], 70)];
        let id = io.submit(0, ops.into_iter().nth(form as usize).unwrap());
        (0..random.u8(0..3)).for_each(|_| turn_without_waiting(&mut proactor));
        io.cancel(id);
        loop {
            match recorder.next(&mut proactor).1 {
                Done::Received(Ok(chunk)) if form == 0 && !chunk.is_empty() => all.extend(&*chunk),
                Done::Received(Ok(chunk)) => break all.extend(&*chunk),
                Done::Read(Ok(_), bytes) => break all.extend(bytes),
                done => break assert!(done.is_cancelled(), "{done:?}"),
            }
        }
    }
    sender.join().unwrap();
    assert!(all == sent);
}

pub fn a_dropped_future_keeps_its_buffer_until_the_kernel_is_done(options: Options) {
    let (mut proactor, count) = (Proactor::with(&options).unwrap(), Arc::new(()));
    let (socket, mut peer) = full();
    let write = proactor.handle().submit(Op::write(&socket, counted(9, &count)));
    turn_without_waiting(&mut proactor);
    drop((write, socket));
    assert_eq!(Arc::strong_count(&count), 2);
    turn_until(&mut proactor, || Arc::strong_count(&count) == 1);
    let mut all = Vec::new();
    peer.read_to_end(&mut all).unwrap();
    assert!(!all.contains(&7));
}

pub fn dropping_things_at_random_leaks_nothing(options: Options) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().canonicalize().unwrap();
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut proactor = Proactor::with(&options.clone().entries(random.u32(1..9))).unwrap();
        let (count, (socket, mut peer), (blocked, _reader)) = (Arc::new(()), unix_pair(), full());
        let (io, (recorder, tagged)) = (proactor.handle(), Recorder::on(&mut proactor));
        let mut futures = Vec::new();
        for _ in 0..random.u8(0..40) {
            let op = match random.u8(0..8) {
                0 => Op::receive_each(&socket),
                1 => Op::read(&socket, vec![], 100),
                2 => Op::write_vectored(&blocked, vec![counted(9, &count), counted(9, &count)]),
                3 => Op::open(&path, Access::Create),
                4 => Op::stat(&path),
                5 => Op::close(Fd::new(file.reopen().unwrap()).unwrap()),
                6 => Op::poll(&blocked, Interest::Writable),
                _ => Op::sleep(TIMEOUT),
            };
            match random.u8(0..3) {
                0 => _ = tagged.submit(0, op),
                1 => futures.push(io.submit(op)),
                _ => {
                    let (inner, count) = (io.clone(), count.clone());
                    io.spawn(async move { drop((inner.submit(op).await, count)) });
                }
            }
            match random.u8(0..5) {
                0 => turn_without_waiting(&mut proactor),
                1 => drop(futures.pop()),
                2 => peer.write_all(b"some").unwrap(),
                _ => {}
            }
        }
        drop((proactor, futures, recorder));
        assert_eq!(Arc::strong_count(&count), 1, "seed {seed}");
        assert!(socket.try_unwrap().is_ok() && blocked.try_unwrap().is_ok(), "seed {seed}");
        let links = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let is_it = |link: &std::fs::DirEntry| link.path().read_link().is_ok_and(|to| to == path);
        assert_eq!(links.filter(is_it).count(), 1, "seed {seed}");
    }
}

pub fn a_handle_that_outlives_its_proactor_is_cancelled(options: Options) {
    let (mut proactor, (socket, _peer)) = (Proactor::with(&options).unwrap(), unix_pair());
    let (io, count) = (proactor.handle(), Arc::new(()));
    let before = io.submit(Op::receive(&socket));
    turn_without_waiting(&mut proactor);
    drop(proactor);
    let (after, held) = (io.submit(Op::receive(&socket)), count.clone());
    io.spawn(async { drop(held) });
    let ends = run(&options, async |_| join_all([before, after]).await);
    assert!(ends.iter().all(Done::is_cancelled) && Arc::strong_count(&count) == 1);
}

pub fn a_descriptor_number_can_be_used_again(options: Options) {
    run(&options, async |io| {
        let (mut socket, mut peer) = tcp_pair();
        for round in 0..20 {
            let waiting = io.submit(Op::read(&socket, vec![], 9));
            io.sleep(Duration::from_micros(100)).await;
            peer.write_all(&[round]).unwrap();
            assert!(matches!(waiting.await, Done::Read(Ok(1), bytes) if bytes == [round]));
            // The same number, in turn for the same socket and for another.
            let mut fd = socket.try_unwrap().unwrap();
            if round % 2 == 1 {
                let (other, its_peer) = tcp_pair();
                rustix::io::dup3(&other, &mut fd, rustix::io::DupFlags::CLOEXEC).unwrap();
                peer = its_peer;
            }
            socket = Fd::new(fd).unwrap();
        }
    });
}

pub fn a_panic_in_a_task_unwinds_cleanly(options: Options) {
    let (socket, _peer) = unix_pair();
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        run(&options, async |io| {
            io.spawn(async { std::panic::resume_unwind(Box::new(())) });
            io.read(&socket, 9).await
        })
    }));
    assert!(unwound.is_err() && socket.try_unwrap().is_ok());
}

pub fn a_caught_panic_loses_no_other_completion(options: Options) {
    struct Fragile;
    impl Handler for Fragile {
        fn start(&mut self, io: &Io) {
            io.submit(0, Op::sleep(Duration::ZERO));
        }

        fn complete(&mut self, _: &Io, _: u64, _: Done) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let mut proactor = Proactor::with(&options).unwrap();
    let (recorder, io) = Recorder::on(&mut proactor);
    proactor.handle().add(Fragile);
    turn_without_waiting(&mut proactor);
    io.submit(7, Op::sleep(Duration::ZERO));
    assert!(catch_unwind(AssertUnwindSafe(|| turn_without_waiting(&mut proactor))).is_err());
    assert_eq!(recorder.next(&mut proactor).0, 7);
}
