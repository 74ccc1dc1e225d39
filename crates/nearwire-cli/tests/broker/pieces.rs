//! A topic's messages that are over the NATS server's `max_payload`.

use nearwire::{Publisher, Subscriber};

use super::*;

#[test]
fn long_messages_arrive_whole_and_in_order_and_other_programs_get_no_piece() {
    let scratch = Scratch::new();
    scratch.write("small.conf", "max_payload: 1000");
    let (_server, port) = nats_server(&scratch, "-c small.conf");
    let address = |rest: &str| format!("nats://127.0.0.1:{port}/camera.{rest}");
    let mut subscriber = Subscriber::open(address("*")).unwrap();
    let mut limited = Subscriber::open(address("left?max_message=2000")).unwrap();
    let mut foreign = Peer::nats(port, "SUB camera.* 1\r\n");

    let refused = Publisher::open(address("left")).unwrap().send(&noise(1000)).unwrap_err();
    assert!(refused.kind() == ErrorKind::TooLarge && refused.to_string().contains("?chunk"));

    let mut publisher = Publisher::open(address("left?chunk&stamp")).unwrap();
    let lens = [100_000].into_iter().chain(850..1100).chain([0, 3 << 20]);
    for len in lens.clone() {
        publisher.send_tagged(len as u8, &noise(len)).unwrap();
    }
    for (sequence, len) in lens.enumerate() {
        let message = subscriber.recv_timeout(TIMEOUT).unwrap();
        assert!(*message == noise(len) && message.tag() == len as u8, "{len}");
        assert_eq!(
            (message.subject(), message.sequence()),
            (Some("camera.left"), Some(sequence as u64))
        );
        assert!(message.time().is_some());
    }
    assert_eq!(limited.recv_timeout(TIMEOUT).unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!(limited.recv_timeout(TIMEOUT).unwrap().len(), 850);

    let head = foreign.line();
    let [headers, all] = [1, 0].map(|n| head.rsplit(' ').nth(n).unwrap().parse::<usize>().unwrap());
    assert_eq!(all - headers, 850, "{head}");
}
