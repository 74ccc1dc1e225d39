//! What each operation does.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;

use super::*;

async fn receive_all(io: &Handle, socket: &Fd) -> Vec<u8> {
    let mut all = Vec::new();
    loop {
        match &*io.receive(socket).await.unwrap() {
            [] => return all,
            bytes => all.extend(bytes),
        }
    }
}

pub fn tcp_connects_accepts_and_carries_more_than_its_buffers(options: Options) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, listener) = (listener.local_addr().unwrap(), Fd::new(listener).unwrap());
    let sent = noise(20 << 20);
    run(&options, async |io| {
        let (server, client) = join(io.accept(&listener), io.connect(address)).await;
        let send = async {
            let client = client.unwrap();
            io.write_all(&client, sent.clone()).await.unwrap();
            io.close(client).await.unwrap();
        };
        assert!(join(send, receive_all(io, &server.unwrap())).await.1 == sent);
    });
}

pub fn a_failed_connect_says_why(options: Options) {
    // A port that is taken, and that nothing listens on.
    let (_ours, theirs) = tcp_pair();
    run(&options, async |io| {
        let refused = io.connect(theirs.local_addr().unwrap()).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
    });
}

pub fn a_unix_socket_connects_by_its_path(options: Options) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    run(&options, async |io| {
        let missing = io.submit(Op::connect_unix(&path)).await;
        assert_eq!(missing.error().unwrap().kind(), ErrorKind::NotFound);
        let listener = Fd::new(UnixListener::bind(&path).unwrap()).unwrap();
        let Done::Opened(client) = io.submit(Op::connect_unix(&path)).await else { panic!() };
        let (client, server) = (client.unwrap(), io.accept(&listener).await.unwrap());
        io.write_all(&client, "hello").await.unwrap();
        assert_eq!(io.read(&server, 4).await.unwrap(), b"hell");
        drop(server);
        let error = io.write_all(&client, "gone").await.unwrap_err();
        assert!([ErrorKind::BrokenPipe, ErrorKind::ConnectionReset].contains(&error.kind()));
    });
}

pub fn files_are_opened_read_written_and_closed(options: Options) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("é 文件");
    run(&options, async |io| {
        assert_eq!(io.open(&path, Access::Read).await.unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(io.stat(&path).await.unwrap_err().kind(), ErrorKind::NotFound);
        let file = io.open(&path, Access::Create).await.unwrap();
        io.write_all(&file, "one ").await.unwrap();
        io.write_all_at(&file, "far", 5 << 30).await.unwrap();
        io.write_all(&file, "two").await.unwrap();
        assert_eq!(io.read_at(&file, 9, 5 << 30).await.unwrap(), b"far");
        assert_eq!(io.read_at(&file, 9, 6 << 30).await.unwrap(), b"");

        let (stat, known) = (io.stat(&path).await.unwrap(), path.metadata().unwrap());
        assert!(stat.is_file() && io.stat(directory.path()).await.unwrap().is_dir());
        assert_eq!((stat.len, stat.inode, stat.mode), (known.len(), known.ino(), known.mode()));
        assert_eq!(stat.modified, known.modified().unwrap());
        let Done::Stat(open) = io.submit(Op::stat_open(&file)).await else { panic!() };
        assert_eq!(open.unwrap(), stat);

        assert_eq!(io.close(file.clone()).await.unwrap_err().kind(), ErrorKind::ResourceBusy);
        io.close(file).await.unwrap();
        let file = io.open(&path, Access::Read).await.unwrap();
        assert_eq!(io.read(&file, 4).await.unwrap(), b"one ");
        let Done::Read(count, buffer) = io.submit(Op::read(&file, b">".into(), 3)).await else {
            panic!()
        };
        assert_eq!((count.unwrap(), &buffer[..]), (3, &b">two"[..]));
        assert_eq!(io.write_all(&file, "no").await.unwrap_err().raw_os_error(), Some(libc::EBADF));

        io.open(&path, Access::Create).await.unwrap();
        for (access, text) in [(Access::Append, "ab"), (Access::Append, "c"), (Access::Update, "X")]
        {
            io.write_all(&io.open(&path, access).await.unwrap(), text).await.unwrap();
        }
        assert_eq!(std::fs::read(&path).unwrap(), b"Xbc");
    });
}

pub fn what_cannot_start_fails_and_gives_its_buffer_back(options: Options) {
    let ((socket, _peer), file) = (unix_pair(), Fd::new(tempfile::tempfile().unwrap()).unwrap());
    run(&options, async |io| {
        for (op, errno) in [
            (Op::open("a\0b", Access::Read), libc::EINVAL),
            (Op::stat(""), libc::ENOENT),
            (Op::connect_unix("x".repeat(200)), libc::ENAMETOOLONG),
            (Op::receive(&file), libc::ENOTSOCK),
            (Op::accept(&socket), libc::EINVAL),
            (Op::read(&file, vec![], 1).at(u64::MAX), libc::EINVAL),
            (Op::poll(&file, Interest::Readable).at(0), libc::EINVAL),
        ] {
            assert_eq!(io.submit(op).await.error().unwrap().raw_os_error(), Some(errno));
        }
        let Done::Written(count, rest) = io.submit(Op::write(&socket, "kept").at(1)).await else {
            panic!()
        };
        assert_eq!(
            (count.unwrap_err().kind(), rest),
            (ErrorKind::NotSeekable, vec!["kept".into()])
        );
        assert_eq!(io.read(&socket, 0).await.unwrap(), b"");
        io.write_all(&socket, "").await.unwrap();
    });
}

pub fn a_vectored_write_gives_back_exactly_the_rest(options: Options) {
    let (sent, (socket, peer)) = (Bytes::from(noise(3000 * 999)), unix_pair());
    let mut parts: Vec<_> = sent.chunks(999).map(|part| sent.slice_ref(part)).collect();
    parts.insert(7, Bytes::new());
    run(&options, async |io| {
        let send = async {
            let (socket, mut left) = (socket, sent.len());
            while !parts.is_empty() {
                let op = Op::write_vectored(&socket, std::mem::take(&mut parts));
                let Done::Written(count, rest) = io.submit(op).await else { panic!() };
                (parts, left) = (rest, left - count.unwrap());
                assert_eq!(parts.iter().map(Bytes::len).sum::<usize>(), left);
            }
        };
        assert!(join(send, receive_all(io, &Fd::new(peer).unwrap())).await.1 == sent);
    });
}

pub fn a_pipe_is_polled_read_and_written(options: Options) {
    let (reader, writer) = io::pipe().unwrap();
    let (reader, writer) = (Fd::new(reader).unwrap(), Fd::new(writer).unwrap());
    let (brief, sent) = (Duration::from_millis(5), noise(1 << 20));
    run(&options, async |io| {
        assert!(io.timeout(brief, io.poll(&reader, Interest::Readable)).await.is_none());
        io.poll(&writer, Interest::Writable).await.unwrap();
        let receive = async {
            let mut all = Vec::new();
            while all.len() < sent.len() {
                // A poll holds for as long as there is something to read.
                io.poll(&reader, Interest::Readable).await.unwrap();
                io.poll(&reader, Interest::Readable).await.unwrap();
                all.extend(io.read(&reader, 10_000).await.unwrap());
            }
            all
        };
        assert!(join(receive, io.write_all(&writer, sent.clone())).await.0 == sent);
        let end = io.submit(Op::read(&reader, vec![], 1));
        io.sleep(brief).await;
        drop(writer);
        assert!(matches!(end.await, Done::Read(Ok(0), _)));
    });
}

pub fn a_file_is_sent_up_to_its_end(options: Options) {
    let (mut file, contents, (socket, peer)) =
        (tempfile::tempfile().unwrap(), noise(12 << 20), tcp_pair());
    file.write_all(&contents).unwrap();
    let file = Fd::new(file).unwrap();
    run(&options, async |io| {
        let send = async {
            let (socket, mut offset) = (socket, 5);
            io.submit(Op::write(&socket, contents[..5].to_vec()).more(true)).await;
            loop {
                match io.submit(Op::send_file(&socket, &file, offset, usize::MAX)).await {
                    Done::Sent(Ok(0)) => return,
                    Done::Sent(count) => offset += count.unwrap() as u64,
                    other => panic!("{other:?}"),
                }
            }
        };
        assert!(join(send, receive_all(io, &Fd::new(peer).unwrap())).await.1 == contents);
    });
}

pub fn timers_end_in_order_and_never_early(options: Options) {
    let mut proactor = Proactor::with(&options).unwrap();
    let ((recorder, io), start) = (Recorder::on(&mut proactor), Instant::now());
    let never = io.submit(99, Op::sleep(Duration::MAX));
    for ms in [30, 0, 20, 1] {
        io.submit(ms, Op::sleep_until(start + Duration::from_millis(ms)));
    }
    for ms in [0, 1, 20, 30] {
        assert!(matches!(recorder.next(&mut proactor), (tag, Done::Elapsed(Ok(()))) if tag == ms));
        assert!(start.elapsed() >= Duration::from_millis(ms));
    }
    io.cancel(never);
    assert!(matches!(recorder.next(&mut proactor), (99, done) if done.is_cancelled()));
}

pub fn the_first_of_several_is_taken_and_the_others_go_on(options: Options) {
    let mut pairs = [unix_pair(), unix_pair(), unix_pair()];
    run(&options, async |io| {
        let reads: Vec<_> =
            pairs.iter().map(|(socket, _)| io.submit(Op::receive(socket))).collect();
        pairs[1].1.write_all(b"b").unwrap();
        let (first, index, others) = select_all(reads).await;
        assert!(matches!(first, Done::Received(Ok(chunk)) if *chunk == *b"b") && index == 1);
        pairs.iter_mut().for_each(|(_, peer)| peer.write_all(b"all").unwrap());
        let all = join_all(others).await;
        let got = |done: &&Done| matches!(done, Done::Received(Ok(chunk)) if **chunk == *b"all");
        assert_eq!(all.iter().filter(got).count(), 2);
    });
}

pub fn a_write_to_a_peer_that_has_shut_down_waits_without_spinning(options: Options) {
    let mut proactor = Proactor::with(&options.spin(Duration::ZERO)).unwrap();
    let ((recorder, io), (socket, mut peer)) = (Recorder::on(&mut proactor), unix_pair());
    while rustix::io::write(&socket, &[0; 4096]).is_ok() {}
    peer.shutdown(std::net::Shutdown::Write).unwrap();
    let file = Fd::new(std::fs::File::open("/proc/self/exe").unwrap()).unwrap();
    io.submit(0, Op::send_file(&socket, &file, 0, 9));
    io.submit(0, Op::write_vectored(&socket, vec!["a".into(), "b".into()]));
    io.submit(0, Op::write(&socket, "c"));
    io.submit(0, Op::poll(&socket, Interest::Writable));
    let (start, time) = (Instant::now(), Duration::from_millis(100));
    let turns =
        std::iter::from_fn(|| Some(proactor.turn(Some(time.checked_sub(start.elapsed())?))));
    assert!(turns.count() < 100 && recorder.0.borrow().done.is_empty());
    assert!(peer.read(&mut vec![0; 16 << 20]).unwrap() > 0);
    (0..4).for_each(|_| assert!(recorder.next(&mut proactor).1.error().is_none()));
}
