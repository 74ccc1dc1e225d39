//! What is compared with what, and the goals.

use std::time::Duration;

use nearwire_bench::Job;
use nearwire_bench::experiments::{busy::ONE_CPU, steady::RANDOM_GAPS};
use nearwire_bench::results::run::{Group, Series};
use nearwire_bench::results::subject::{BARE_FUTEX, UNTOUCHED, family};
use nearwire_wire::units::{format_count, format_size};

use self::Goal::{AtMost, Faster, LaterBy, ReceiverUnder};
use self::Part::*;
use crate::subjects::frames::FRAME;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Steady,
    Random,
    Busy,
    PythonBusy,
    Aeron,
    Pingpong,
    Stream,
    Sleep,
    Loan,
    OneCpu,
    Topics,
    Calls,
    Frames,
    Kernel,
    Python,
    Data,
    Shared,
    Pools,
    Cpp,
    Costs,
}

/// Subjects that alternate with each other. The first is Nearwire's.
pub struct Case {
    pub part: Part,
    pub group: Group,
    /// Each has the place in the group of the subject that it is for.
    pub goals: Vec<(usize, Goal)>,
    pub has_long_rounds: bool,
}

/// A peer is named without its options. Of its settings, the fastest counts.
pub enum Goal {
    /// At least this many times as fast as the peer.
    Faster(String, f64),
    /// At most this many times the peer's time.
    AtMost(String, f64),
    /// At most this many microseconds more than the peer's time.
    LaterBy(String, f64),
    /// The receiver takes less than this share of a CPU.
    ReceiverUnder(f64),
}

/// An idle receiver takes less than this share of a CPU, and so shows as 0.01% at most.
pub const IDLE_SHARE: f64 = 0.000_15;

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
        let series = |name: &str| {
            let mut series = Series::of(Job { subject: name.into(), ..job.clone() });
            series.subject.shares_server = family(name) == "aeron";
            series
        };
        let title = title.replace("SIZE", &format_size(size));
        let group = Group::new(title, subjects.split(", ").map(series).collect());
        Self { part, group, goals: Vec::new(), has_long_rounds: false }
    }

    fn faster_than(mut self, peer: &str, times: f64) -> Self {
        self.goals.push((0, Faster(peer.into(), times)));
        self
    }

    fn within(mut self, peer: &str, times: f64) -> Self {
        self.goals.push((0, AtMost(peer.into(), times)));
        self
    }

    fn lasting(self, millis: u64) -> Self {
        self.with(|job| job.duration = Duration::from_millis(millis))
    }

    fn with_number(self, name: &str, number: u64) -> Self {
        self.with(|job| _ = job.numbers.insert(name.into(), number))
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
        let is_on_one = case.part == OneCpu || case.group.job().variant == ONE_CPU;
        case.with(|job| job.cpus = [first, if is_on_one { first } else { second }])
    };
    let lists = [one_way(), busy(), aeron(), channels(), patterns(), kernel(), languages(), data()];
    lists.into_iter().chain([shared(), pools()]).flatten().map(pin).collect()
}

/// A channel and a topic, from a sender that sleeps between messages.
fn one_way() -> Vec<Case> {
    let mut cases = Vec::new();
    for (part, rate) in [(Steady, 100), (Steady, 1000), (Random, 100), (Random, 1000)] {
        let (gaps, variant) = if part == Steady { ("even", "") } else { ("random", RANDOM_GAPS) };
        let title = format!("One way, SIZE, {} Hz, {gaps} gaps", format_count(rate));
        let case = Case::new(part, &title, "steady", 64, &format!("shm, topic, {BARE_FUTEX}"));
        let case = case.with(|job| job.variant = variant.into()).with_number("rate", rate);
        let mut case = case.lasting(if rate == 100 { 1500 } else { 300 });
        case.has_long_rounds = rate == 100;
        for ours in 0..2 {
            if part == Steady {
                case.goals.push((ours, Faster(BARE_FUTEX.into(), 20.0)));
                case.goals.push((ours, ReceiverUnder(0.05)));
            } else {
                case.goals.push((ours, AtMost(BARE_FUTEX.into(), 1.25)));
            }
        }
        cases.push(case);
    }
    cases
}

/// Round trips beside busy loops.
fn busy() -> Vec<Case> {
    let trip = |title| Case::new(Busy, title, "busy", 32, "shm, bare pipe").lasting(100);
    let one_cpu = trip("Round trip on one busy CPU, SIZE").with(|job| job.variant = ONE_CPU.into());
    let mut cases =
        vec![one_cpu.within("bare pipe", 1.2), trip("Round trip on two busy CPUs, SIZE")];
    for pairs in [1, 2, 4, 8] {
        for loops in [0, 2, 4] {
            let title = format!("Python round trip, pairs: {pairs}, busy loops: {loops}");
            let subjects = "python nearwire?unpinned, python Pipe?unpinned";
            let case = Case::new(PythonBusy, &title, PINGPONG, 64, subjects).lasting(250);
            let case = case.with_number("pairs", pairs).with_number("loops", loops);
            cases.push(Case { has_long_rounds: true, ..case.faster_than("python Pipe", 1.0) });
        }
    }
    cases
}

fn aeron() -> Vec<Case> {
    let subjects = "shm, aeron?offer, aeron?claim";
    let trip = |size| Case::new(Aeron, "Round trip, SIZE", PINGPONG, size, subjects);
    let stream = |size| Case::new(Aeron, "Stream, SIZE", STREAM, size, subjects);
    vec![
        trip(32).faster_than("aeron", 1.0),
        trip(1032).faster_than("aeron", 1.0),
        stream(32).faster_than("aeron", 1.0),
        stream(1032).faster_than("aeron", 1.5),
    ]
}

fn channels() -> Vec<Case> {
    let beside = |iceoryx| format!("shm, bare memory, {iceoryx}, zeromq");
    let trip = |size| Case::new(Pingpong, "Round trip, SIZE", PINGPONG, size, &beside(FOR_TRIPS));
    let both_ways = format!("recv_into, {}", beside(FOR_TRIPS));
    let large_trip = |size| Case::new(Pingpong, "Round trip, SIZE", PINGPONG, size, &both_ways);
    let stream = |size| Case::new(Stream, "Stream, SIZE", STREAM, size, &beside(FOR_STREAMS));
    let (title, twice) = ("Loaned round trip, SIZE against 64 KiB", [UNTOUCHED; 2].join(", "));
    let mut loans = Case::new(Loan, title, PINGPONG, 64 << 20, &twice);
    loans.group.series[1].job.size = 64 << 10;
    let one_cpu = Case::new(OneCpu, "Round trip on one CPU, SIZE", PINGPONG, 32, "shm, bare pipe");
    let title = "Round trip with wait=sleep, SIZE";
    let sleeping = Case::new(Sleep, title, PINGPONG, 32, "shm?wait=sleep, bare pipe");
    vec![
        trip(32).faster_than("iceoryx2", 4.0).faster_than("bare memory", 0.91),
        trip(256).faster_than("iceoryx2", 2.2),
        trip(1032).faster_than("iceoryx2", 2.2),
        trip(4096).faster_than("iceoryx2", 2.2),
        large_trip(64 << 10).faster_than("iceoryx2", 1.2),
        large_trip(1 << 20).faster_than("iceoryx2", 1.2),
        stream(32).faster_than("iceoryx2", 10.0),
        stream(1032).faster_than("iceoryx2", 3.0),
        sleeping.within("bare pipe", 1.25),
        loans.within(UNTOUCHED, 2.0),
        one_cpu.within("bare pipe", 1.2),
    ]
}

fn patterns() -> Vec<Case> {
    let trips = format!("topic, {FOR_TRIPS}");
    let trip = |size| Case::new(Topics, "Topic round trip, SIZE", PINGPONG, size, &trips);
    let streams = format!("topic?overflow=block, shm, {FOR_STREAMS}");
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
        trip(32).faster_than("iceoryx2", 3.0),
        trip(1032).faster_than("iceoryx2", 1.0),
        stream(32).faster_than("iceoryx2", 5.0),
        stream(1032).faster_than("iceoryx2", 1.0).faster_than("shm", 0.7),
        call.faster_than("iceoryx2 calls", 3.0),
        call_among_idle.within("service", 2.0),
        frame(1).within("iceoryx2 frames", 1.0),
        frame(8).within("iceoryx2 frames", 1.0),
        frame(64).within("iceoryx2 frames", 1.0),
    ]
}

fn kernel() -> Vec<Case> {
    let mut cases = Vec::new();
    let case = |ours: &str, peer: &str, experiment, size| {
        let (title, both) = (format!("{experiment} on {ours}, SIZE"), format!("{ours}, {peer}"));
        Case::new(Kernel, &title, experiment, size, &both)
    };
    for scheme in ["pipe", "fifo", "unix", "tcp", "seqpacket", "dgram", "udp", "mq", "sysv"] {
        let bare = format!("bare {}", scheme.replace("fifo", "pipe"));
        for size in [32, 1032] {
            cases.push(case(scheme, &bare, PINGPONG, size).within(&bare, 1.1));
            if scheme != "udp" {
                cases.push(case(scheme, &bare, STREAM, size).faster_than(&bare, 0.9));
            }
        }
    }
    cases.push(case("batched?unix", "unix", STREAM, 32).faster_than("unix", 10.0));
    cases.push(case("file?wait=sleep", "bare pipe", STREAM, 1032).faster_than("bare pipe", 2.0));
    cases
}

fn languages() -> Vec<Case> {
    let python = |title, experiment, size, millis| {
        Case::new(Python, title, experiment, size, PYTHON).lasting(millis)
    };
    let trip = python("Python round trip, SIZE", PINGPONG, 64, 100);
    let frames = python("Python 1080p frames", STREAM, FRAME, 400);
    let frames = frames.with(|job| job.variant = "frames".into());
    let cpp = Case::new(Cpp, "C++ round trip, SIZE", PINGPONG, 32, "c++, rust, shm");
    vec![
        trip.faster_than("python Pipe", 10.0).faster_than("python pyzmq", 20.0),
        python("Python stream, SIZE", STREAM, 64, 100).faster_than("python pyzmq", 2.0),
        frames.faster_than("python pyzmq", 5.0).faster_than("python iceoryx2", 1.0),
        cpp.within("rust", 1.15),
    ]
}

/// Objects and tables between two Python processes.
fn data() -> Vec<Case> {
    let case = |title, variant: &str, ours: &[&str], peers: &[&str], millis| {
        let ours = ours.iter().map(|name| format!("python {name}"));
        let peers = peers.iter().map(|name| format!("python {name}, python {name}?unpinned"));
        let subjects = ours.chain(peers).collect::<Vec<_>>().join(", ");
        let case = Case::new(Data, title, PINGPONG, 0, &subjects).lasting(millis);
        Case { has_long_rounds: millis > 100, ..case.with(|job| job.variant = variant.into()) }
    };
    let (ours, title) = (["send_object", "send_array"], "A dict with a 1080p frame");
    let frame = case(title, "frame dict", &ours, &["Queue", "pyzmq"], 300);
    let (ours, title) = (["send_object", "pickle and send"], "A small dict, round trip");
    let mut small = case(title, "small dict", &ours, &["Pipe"], 100);
    small.goals.push((0, LaterBy("python pickle and send".into(), 2.0)));
    let table = case("A table of a million rows", "table", &["send_table"], &["Pipe"], 500);
    let title = "Receiving a million rows against 100,000";
    let mut receiving = case(title, "table's receiver", &["send_table"; 2], &[], 500);
    for (series, rows) in receiving.group.series.iter_mut().zip([1_000_000, 100_000]) {
        series.job.numbers.insert("rows".into(), rows);
    }
    let frame = frame.faster_than("python Queue", 15.0).faster_than("python pyzmq", 4.0);
    vec![
        frame.within("python send_array", 1.2),
        small.faster_than("python Pipe", 5.0),
        table.with_number("rows", 1_000_000).faster_than("python Pipe", 5.0),
        receiving.within("python send_table", 1.2),
    ]
}

/// One busy client, and servers that share a name.
fn shared() -> Vec<Case> {
    let case = |size| {
        let subjects = "servers?shared=1, servers?shared=2, servers?shared=8, sole server";
        let mut case = Case::new(Shared, "Call, SIZE", PINGPONG, size, subjects);
        case.goals.extend((0..3).map(|ours| (ours, AtMost("sole server".into(), 2.0))));
        case
    };
    [64, 1032, 1 << 20].map(case).into()
}

/// Python's process pools, with two workers.
fn pools() -> Vec<Case> {
    const STANDARD: &str = "python ProcessPoolExecutor";
    let case = |title, work: &str, others: &str, millis| {
        let subjects = format!("python Executor, {STANDARD}{others}");
        let case = Case::new(Pools, title, PINGPONG, 0, &subjects).lasting(millis);
        Case { has_long_rounds: millis > 200, ..case.with(|job| job.variant = work.into()) }
    };
    let map = case("map of 100,000 tiny tasks", "pool map", ", python Pool", 300);
    let frame = case("A 1080p frame in and out", "pool frame", ", python Ray", 500);
    vec![
        case("submit(f).result()", "pool call", "", 200).faster_than(STANDARD, 5.0),
        map.faster_than(STANDARD, 10.0).faster_than("python Pool", 1.0),
        frame.faster_than(STANDARD, 10.0).faster_than("python Ray", 4.0),
        case("Tasks that compute for 10 ms", "pool compute", "", 200).within(STANDARD, 1.0),
    ]
}
