//! What is compared with what, and the goals.

use std::time::Duration;

use nearwire_bench::Job;
use nearwire_bench::results::run::{Group, Series};
use nearwire_bench::results::subject::UNTOUCHED;
use nearwire_wire::units::format_size;

use self::Goal::{AtMost, Faster};
use self::Part::*;
use crate::subjects::frames::FRAME;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Pingpong,
    Stream,
    Loan,
    OneCpu,
    Topics,
    Calls,
    Frames,
    Kernel,
    Python,
    Cpp,
    Costs,
}

/// Subjects that alternate with each other. The first is Nearwire's.
pub struct Case {
    pub part: Part,
    pub group: Group,
    /// Each names a peer without its options. Of the peer's settings, the fastest counts.
    pub goals: Vec<(String, Goal)>,
}

#[derive(Clone, Copy)]
pub enum Goal {
    /// At least this many times as fast as the peer.
    Faster(f64),
    /// At most this many times the peer's time.
    AtMost(f64),
}

const PINGPONG: &str = "pingpong";
const STREAM: &str = "stream";

// The settings of iceoryx2 that are tried. `pause` puts a spin hint between polls.
const FOR_TRIPS: &str = "iceoryx2?queue=1, iceoryx2?queue=1&pause, iceoryx2?queue=16&pause";
const FOR_STREAMS: &str = "iceoryx2?queue=64&pause, iceoryx2?queue=1024, iceoryx2?queue=1024&pause";
const FOR_CALLS: &str =
    "iceoryx2 calls?active=1, iceoryx2 calls?active=1&pause, iceoryx2 calls?active=2&pause";
const PYTHON: &str = "python nearwire, python Pipe, python Pipe?unpinned, python pyzmq, \
    python pyzmq?unpinned, python iceoryx2, python iceoryx2?poll";

impl Case {
    /// `subjects` are separated by commas. `SIZE` in the title stands for the size.
    fn new(part: Part, title: &str, experiment: &str, size: usize, subjects: &str) -> Self {
        let job = Job { size, duration: Duration::from_millis(40), ..Job::default() };
        let job = Job { experiment: experiment.into(), ..job };
        let series = |name: &str| Series::of(Job { subject: name.into(), ..job.clone() });
        let title = title.replace("SIZE", &format_size(size));
        let group = Group::new(title, subjects.split(", ").map(series).collect());
        Self { part, group, goals: Vec::new() }
    }

    fn goal(mut self, peer: &str, goal: Goal) -> Self {
        self.goals.push((peer.into(), goal));
        self
    }

    /// Makes a change to every subject's job.
    fn with(mut self, change: impl Fn(&mut Job)) -> Self {
        self.group.series.iter_mut().for_each(|series| change(&mut series.job));
        self
    }
}

/// Every comparison.
pub fn all([first, second]: [usize; 2]) -> Vec<Case> {
    let pin = |case: Case| {
        let cpus = [first, if case.part == OneCpu { first } else { second }];
        case.with(|job| job.cpus = cpus)
    };
    [channels(), patterns(), kernel(), languages()].into_iter().flatten().map(pin).collect()
}

fn channels() -> Vec<Case> {
    let beside = |iceoryx| format!("shm, bare memory, {iceoryx}, zeromq");
    let trip = |size| Case::new(Pingpong, "Round trip, SIZE", PINGPONG, size, &beside(FOR_TRIPS));
    let stream = |size| Case::new(Stream, "Stream, SIZE", STREAM, size, &beside(FOR_STREAMS));
    let (title, twice) = ("Loaned round trip, SIZE against 64 KiB", [UNTOUCHED; 2].join(", "));
    let mut loans = Case::new(Loan, title, PINGPONG, 64 << 20, &twice);
    loans.group.series[1].job.size = 64 << 10;
    let one_cpu = Case::new(OneCpu, "Round trip on one CPU, SIZE", PINGPONG, 32, "shm, bare pipe");
    vec![
        trip(32).goal("iceoryx2", Faster(4.0)).goal("bare memory", AtMost(1.25)),
        trip(1032).goal("iceoryx2", Faster(1.8)),
        trip(64 << 10).goal("iceoryx2", AtMost(1.1)),
        trip(1 << 20).goal("iceoryx2", AtMost(1.1)),
        stream(32).goal("iceoryx2", Faster(10.0)),
        stream(1032).goal("iceoryx2", Faster(3.0)),
        loans.goal(UNTOUCHED, AtMost(2.0)),
        one_cpu.goal("bare pipe", AtMost(1.2)),
    ]
}

fn patterns() -> Vec<Case> {
    let trips = format!("topic, {FOR_TRIPS}");
    let trip = |size| Case::new(Topics, "Topic round trip, SIZE", PINGPONG, size, &trips);
    let streams = format!("topic?overflow=block, {FOR_STREAMS}");
    let stream = |size| Case::new(Topics, "Topic stream, SIZE", STREAM, size, &streams);
    let call = Case::new(Calls, "Call, SIZE", PINGPONG, 64, &format!("service, {FOR_CALLS}"));
    let title = "Call among 1,000 idle clients";
    let call_among_idle = Case::new(Calls, title, PINGPONG, 64, "service?idle=1000, service");
    let frame = |count: u32| {
        let ours = format!("frames?subscribers={count}");
        let subjects = format!("{ours}, iceoryx2 {ours}, iceoryx2 {ours}&overflow");
        Case::new(Frames, &format!("1080p frame to {count}"), PINGPONG, FRAME, &subjects)
    };
    vec![
        trip(32).goal("iceoryx2", Faster(3.0)),
        trip(1032).goal("iceoryx2", Faster(1.0)),
        stream(32).goal("iceoryx2", Faster(5.0)),
        stream(1032).goal("iceoryx2", Faster(1.0)),
        call.goal("iceoryx2 calls", Faster(3.0)),
        call_among_idle.goal("service", AtMost(2.0)),
        frame(1).goal("iceoryx2 frames", AtMost(1.0)),
        frame(8).goal("iceoryx2 frames", AtMost(1.0)),
        frame(64).goal("iceoryx2 frames", AtMost(1.0)),
    ]
}

fn kernel() -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |ours: &str, peer: &str, experiment, size, goal| {
        let (title, both) = (format!("{experiment} on {ours}, SIZE"), format!("{ours}, {peer}"));
        cases.push(Case::new(Kernel, &title, experiment, size, &both).goal(peer, goal));
    };
    for scheme in ["pipe", "fifo", "unix", "tcp", "seqpacket", "dgram", "udp", "mq", "sysv"] {
        let bare = format!("bare {}", scheme.replace("fifo", "pipe"));
        for size in [32, 1032] {
            add(scheme, &bare, PINGPONG, size, AtMost(1.1));
            if scheme != "udp" {
                add(scheme, &bare, STREAM, size, Faster(0.9));
            }
        }
    }
    add("batched?unix", "unix", STREAM, 32, Faster(10.0));
    add("file?wait=sleep", "bare pipe", STREAM, 1032, Faster(2.0));
    cases
}

fn languages() -> Vec<Case> {
    let python = |title, experiment, size, millis| {
        let case = Case::new(Python, title, experiment, size, PYTHON);
        case.with(|job| job.duration = Duration::from_millis(millis))
    };
    let trip = python("Python round trip, SIZE", PINGPONG, 64, 100);
    let frames = python("Python 1080p frames", STREAM, FRAME, 400);
    let frames = frames.with(|job| job.variant = "frames".into());
    let cpp = Case::new(Cpp, "C++ round trip, SIZE", PINGPONG, 32, "c++, rust, shm");
    vec![
        trip.goal("python Pipe", Faster(10.0)).goal("python pyzmq", Faster(20.0)),
        python("Python stream, SIZE", STREAM, 64, 100).goal("python pyzmq", Faster(2.0)),
        frames.goal("python pyzmq", Faster(5.0)).goal("python iceoryx2", Faster(1.0)),
        cpp.goal("rust", AtMost(1.15)),
    ]
}
