//! No frames from clients and workers, in any order and with any deaths, crash the broker, and all
//! that it sends is whole frames.
#![no_main]

use std::time::Duration;

use nearwire_broker::{Config, Simulation};
use nearwire_wire::frame::Header;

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
        match step / 4 % 8 {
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
            _ => broker.send(*peer, bytes),
        }
    }
});
