//! No frames from clients and workers, in any order and with any deaths, crash the broker, and all
//! that it sends is whole frames.
#![no_main]

use std::time::Duration;

use nearwire_broker::{Config, Simulation};
use nearwire_wire::frame::Header;
use nearwire_wire::work::{self, CANCEL, CLIENT_WITH_IDS, DATA, ID, WORKER_WITH_PREFETCH};

fn frame(tag: u8, payload: &[u8]) -> Vec<u8> {
    [Header::new(payload.len(), tag).as_bytes(), payload].concat()
}

libfuzzer_sys::fuzz_target!(|steps: Vec<(u8, &[u8])>| {
    let mut config = Config::default();
    let limits = &mut config.limits;
    (limits.max_message, limits.queue_size, limits.backlog, limits.total) =
        (40_000, 400, 200, 2000);
    limits.deadline = Duration::from_secs(1);
    let mut broker = Simulation::new(config);
    let mut peers = [0; 4].map(|_| broker.connect(false));
    for (step, bytes) in steps {
        let peer = &mut peers[usize::from(step % 4)];
        // Random bytes would seldom make a small count, or the id of an open request.
        let number = bytes.first().map_or(0, |byte| byte % 16);
        match step / 4 % 16 {
            0 => broker.kill(std::mem::replace(peer, u64::MAX)),
            1 => *peer = broker.connect(false),
            2 => broker.wait(Duration::from_secs(bytes.len() as u64)),
            3 => {
                let output = broker.read(*peer).0;
                let mut rest = &output[..];
                while !rest.is_empty() {
                    let (len, _, start) = Header::parse(rest).unwrap();
                    rest = &rest[start + len as usize..];
                }
            }
            4 => broker.shut_down(*peer),
            5 => broker.send(*peer, &frame(CLIENT_WITH_IDS, b"")),
            6 => {
                let greeting = work::prefetch_greeting(number.into(), b"");
                broker.send(*peer, &frame(WORKER_WITH_PREFETCH, &greeting));
            }
            7 => broker.send(*peer, &frame(ID, &work::encode_id(number.into()))),
            8 => broker.send(*peer, &frame(CANCEL, &work::encode_id(number.into()))),
            9 | 10 => broker.send(*peer, &frame(DATA, bytes)),
            _ => broker.send(*peer, bytes),
        }
    }
});
