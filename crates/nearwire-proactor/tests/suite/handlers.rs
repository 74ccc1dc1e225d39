//! Tags, operations that repeat, and wake-ups.

use std::future::poll_fn;
use std::sync::mpsc;
use std::task::Poll;

use super::*;

pub fn each_handler_gets_its_own_tags(options: Options) {
    let mut proactor = Proactor::with(&options).unwrap();
    let seats = [0, 1].map(|_| (Recorder::on(&mut proactor), unix_pair()));
    for (number, ((_, io), (socket, peer))) in seats.iter().enumerate() {
        io.submit(u64::MAX, Op::read(socket, vec![], 9));
        (&*peer).write_all(&[number as u8]).unwrap();
    }
    for (number, ((recorder, _), _)) in seats.iter().enumerate() {
        let (u64::MAX, Done::Read(Ok(1), bytes)) = recorder.next(&mut proactor) else { panic!() };
        assert_eq!(bytes, [number as u8]);
    }
    proactor.handle().spawn({
        let io = proactor.handle();
        async move { io.stop() }
    });
    proactor.run().unwrap();
    assert!(seats.iter().all(|((recorder, _), _)| recorder.0.borrow().done.is_empty()));
}

pub fn accepts_repeat_until_they_are_cancelled(options: Options) {
    let mut proactor = Proactor::with(&options).unwrap();
    let (recorder, io) = Recorder::on(&mut proactor);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, listener) = (listener.local_addr().unwrap(), Fd::new(listener).unwrap());
    let accepting = io.submit(7, Op::accept_each(&listener));
    for burst in [1, 50, 1] {
        let clients: Vec<_> = (0..burst).map(|_| TcpStream::connect(address).unwrap()).collect();
        for _ in &clients {
            assert!(matches!(recorder.next(&mut proactor), (7, Done::Opened(Ok(_)))));
        }
    }
    io.cancel(accepting);
    assert!(recorder.next(&mut proactor).1.is_cancelled());
    io.cancel(accepting);
    turn_without_waiting(&mut proactor);
    assert!(recorder.0.borrow().done.is_empty() && listener.try_unwrap().is_ok());
}

pub fn receives_repeat_in_order_even_while_every_buffer_is_held(options: Options) {
    for held in [0, usize::MAX] {
        let mut proactor = Proactor::with(&options.clone().buffers(3, 1000)).unwrap();
        let ((recorder, io), (socket, mut peer)) = (Recorder::on(&mut proactor), tcp_pair());
        io.submit(0, Op::receive_each(&socket));
        let sender = std::thread::spawn(move || peer.write_all(&noise(1 << 20)).unwrap());
        let (mut chunks, mut all) = (Vec::new(), Vec::<u8>::new());
        loop {
            let (_, Done::Received(chunk)) = recorder.next(&mut proactor) else { panic!() };
            match chunk.unwrap() {
                chunk if chunk.is_empty() => break,
                chunk if chunks.len() < held => chunks.push(chunk),
                chunk => all.extend(&*chunk),
            }
        }
        sender.join().unwrap();
        assert!(socket.try_unwrap().is_ok());
        drop(proactor);
        chunks.iter().for_each(|chunk| all.extend(&**chunk));
        assert!(all == noise(1 << 20));
    }
}

pub fn a_close_behind_the_last_bytes_is_not_missed(options: Options) {
    run(&options, async |io| {
        let (socket, mut peer) = tcp_pair();
        let waiting = io.submit(Op::receive(&socket));
        io.sleep(Duration::from_millis(1)).await;
        peer.write_all(b"last").unwrap();
        drop(peer);
        assert!(matches!(waiting.await, Done::Received(Ok(chunk)) if *chunk == *b"last"));
        for _ in 0..2 {
            assert!(io.receive(&socket).await.unwrap().is_empty());
        }
    });
}

pub fn another_thread_wakes_a_handler_and_a_task(options: Options) {
    let mut proactor = Proactor::with(&options.spin(Duration::ZERO)).unwrap();
    let ((recorder, io), (wakers, taken)) = (Recorder::on(&mut proactor), mpsc::channel());
    let thread = std::thread::spawn(|| taken.into_iter().for_each(std::task::Waker::wake));
    // A wake-up that is lost leaves this timer to end the turn.
    io.submit(u64::MAX, Op::sleep(TIMEOUT));
    for tag in 0..2000 {
        wakers.send(io.waker(tag)).unwrap();
        while recorder.0.borrow().done.is_empty() {
            proactor.turn(None).unwrap();
        }
        assert!(matches!(recorder.next(&mut proactor), (woken, Done::Woken) if woken == tag));
    }
    let mut polls = 0;
    let counted = poll_fn(|context| {
        polls += 1;
        wakers.send(context.waker().clone()).unwrap();
        if polls < 2000 { Poll::Pending } else { Poll::Ready(()) }
    });
    proactor.block_on(counted).unwrap();
    assert!(recorder.0.borrow().done.is_empty());
    drop(proactor);
    wakers.send(io.waker(0)).unwrap();
    drop(wakers);
    thread.join().unwrap();
}

/// With one entry, the submission queue is always full and the completion queue overflows.
pub fn tiny_queues_carry_hundreds_of_operations(options: Options) {
    let mut proactor = Proactor::with(&options.entries(1).buffers(4, 64)).unwrap();
    let (recorder, io) = Recorder::on(&mut proactor);
    let mut pairs: Vec<_> = (0..100).map(|_| unix_pair()).collect();
    let submit = |(tag, (socket, _)): (u64, &(Fd, _))| io.submit(tag, Op::receive_each(socket));
    let ids: Vec<_> = (0..).zip(&pairs).map(submit).collect();
    for round in 0..3 {
        turn_without_waiting(&mut proactor);
        pairs.iter_mut().for_each(|(_, peer)| peer.write_all(&[round]).unwrap());
        let mut tags = [0; 100].map(|_| match recorder.next(&mut proactor) {
            (tag, Done::Received(Ok(chunk))) if *chunk == [round] => tag,
            other => panic!("{other:?}"),
        });
        tags.sort();
        assert!(tags.into_iter().eq(0..100));
    }
    ids.iter().for_each(|&id| io.cancel(id));
    assert!(ids.iter().all(|_| recorder.next(&mut proactor).1.is_cancelled()));
}

pub fn a_retired_handler_lets_go_of_its_descriptors(options: Options) {
    let mut proactor = Proactor::with(&options).unwrap();
    let ((recorder, io), (socket, mut peer)) = (Recorder::on(&mut proactor), unix_pair());
    io.submit(0, Op::receive_each(&socket));
    turn_without_waiting(&mut proactor);
    io.retire();
    turn_without_waiting(&mut proactor);
    io.submit(0, Op::receive_each(&socket));
    drop(socket);
    peer.set_nonblocking(true).unwrap();
    turn_until(&mut proactor, || matches!(peer.read(&mut [0]), Ok(0)));
    assert!(Rc::strong_count(&recorder.0) == 1 && recorder.0.borrow().done.is_empty());
}

pub fn a_busy_stream_does_not_starve_another(options: Options) {
    let mut proactor = Proactor::with(&options.buffers(2, 16)).unwrap();
    let ((recorder, io), mut pairs) = (Recorder::on(&mut proactor), [tcp_pair(), tcp_pair()]);
    for (tag, (socket, peer)) in (0..).zip(&mut pairs) {
        peer.write_all(&[0; 16_000]).unwrap();
        io.submit(tag, Op::receive_each(socket));
    }
    assert!((0..200).any(|_| recorder.next(&mut proactor).0 == 1));
}
