//! What is held against what, and the goals.

use std::time::Duration;

use nearwire_bench::{Job, UNTOUCHED};

use crate::report::{Bound, Case, Goal};
use crate::{Part, calls, frames, iceoryx};

const PINGPONG: &str = "pingpong";
const STREAM: &str = "stream";
const ROUND: Duration = Duration::from_millis(40);

/// Every comparison, with Nearwire as the first job of each.
pub fn cases(cpus: [usize; 2]) -> Vec<(Part, Case)> {
    use Bound::{AtMost, Faster};
    let job = |subject: &str, experiment: &str, size, cpus| Job {
        subject: subject.into(),
        experiment: experiment.into(),
        size,
        cpus,
        duration: ROUND,
        ..Job::default()
    };
    let goal = |peer: &str, bound| Goal { peer: peer.into(), bound };
    let mut cases = Vec::new();
    for (experiment, size, goals) in [
        (PINGPONG, 32, vec![goal("iceoryx2", Faster(4.0)), goal("bare memory", AtMost(1.25))]),
        (PINGPONG, 1032, vec![goal("iceoryx2", Faster(1.8))]),
        (PINGPONG, 64 << 10, vec![goal("iceoryx2", AtMost(1.1))]),
        (PINGPONG, 1 << 20, vec![goal("iceoryx2", AtMost(1.1))]),
        (STREAM, 32, vec![goal("iceoryx2", Faster(10.0))]),
        (STREAM, 1032, vec![goal("iceoryx2", Faster(3.0))]),
    ] {
        let (part, work, settings) = match experiment {
            PINGPONG => (Part::Pingpong, "Round trip", iceoryx::FOR_ROUND_TRIPS),
            _ => (Part::Stream, "Stream", iceoryx::FOR_STREAMS),
        };
        let subjects = ["shm", "bare memory"].iter().chain(settings).chain(&["zeromq"]);
        let jobs = subjects.map(|subject| job(subject, experiment, size, cpus)).collect();
        let title = format!("{work}, {}", nearwire_wire::units::format_size(size));
        cases.push((part, Case { title, jobs, goals }));
    }
    cases.push((
        Part::Loan,
        Case {
            title: "Loaned round trip, 64 MiB against 64 KiB".into(),
            jobs: [64 << 20, 64 << 10].map(|size| job(UNTOUCHED, PINGPONG, size, cpus)).into(),
            goals: vec![goal(UNTOUCHED, AtMost(2.0))],
        },
    ));
    cases.push((
        Part::OneCpu,
        Case {
            title: "Round trip on one CPU, 32 B".into(),
            jobs: ["shm", "bare pipe"]
                .map(|subject| job(subject, PINGPONG, 32, [cpus[0]; 2]))
                .into(),
            goals: vec![goal("bare pipe", AtMost(1.2))],
        },
    ));
    let mut against = |part, title: &str, ours: &str, peers: &[&str], experiment, size, bound| {
        let jobs = [ours].into_iter().chain(peers.iter().copied());
        let jobs = jobs.map(|subject| job(subject, experiment, size, cpus)).collect();
        let goals = vec![goal(crate::report::family(peers[0]), bound)];
        cases.push((part, Case { title: title.into(), jobs, goals }));
    };
    let (trips, streams) = (iceoryx::FOR_ROUND_TRIPS, iceoryx::FOR_STREAMS);
    against(Part::Topics, "Topic round trip, 32 B", "topic", trips, PINGPONG, 32, Faster(3.0));
    against(Part::Topics, "Topic round trip, 1,032 B", "topic", trips, PINGPONG, 1032, Faster(1.0));
    let lossless = "topic?overflow=block";
    against(Part::Topics, "Topic stream, 32 B", lossless, streams, STREAM, 32, Faster(5.0));
    against(Part::Topics, "Topic stream, 1,032 B", lossless, streams, STREAM, 1032, Faster(1.0));
    against(Part::Calls, "Call, 64 B", "service", calls::SETTINGS, PINGPONG, 64, Faster(3.0));
    let crowd = "Call among 1,000 idle clients";
    against(Part::Calls, crowd, "service?idle=1000", &["service"], PINGPONG, 64, AtMost(2.0));
    for count in [1, 8, 64] {
        let (title, ours) =
            (format!("1080p frame to {count}"), format!("frames?subscribers={count}"));
        let peers = [format!("iceoryx2 {ours}"), format!("iceoryx2 {ours}&overflow")];
        let peers = peers.each_ref().map(String::as_str);
        against(Part::Frames, &title, &ours, &peers, PINGPONG, frames::FRAME, AtMost(1.0));
    }
    let mut pair = |ours: &str, peer: String, experiment, size, bound| {
        let title = format!("{experiment} on {ours}, {}", nearwire_wire::units::format_size(size));
        let jobs = [ours, &peer].map(|subject| job(subject, experiment, size, cpus)).into();
        cases.push((Part::Kernel, Case { title, jobs, goals: vec![goal(&peer, bound)] }));
    };
    for scheme in ["pipe", "fifo", "unix", "tcp", "seqpacket", "dgram", "udp", "mq", "sysv"] {
        let bare = format!("bare {}", if scheme == "fifo" { "pipe" } else { scheme });
        for size in [32, 1032] {
            pair(scheme, bare.clone(), PINGPONG, size, AtMost(1.1));
            if scheme != "udp" {
                pair(scheme, bare.clone(), STREAM, size, Faster(0.9));
            }
        }
    }
    pair("batched?unix", "unix".into(), STREAM, 32, Faster(10.0));
    pair("file?wait=sleep", "bare pipe".into(), STREAM, 1032, Faster(2.0));
    cases
}
