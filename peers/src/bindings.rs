//! The rounds that run in Python or C++. `scripts/build` makes what they need.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use nearwire_bench::Job;

use crate::Part;
use crate::report::{Bound, Case, Goal};

pub const CPP: &str = "c++";
pub const RUST: &str = "rust";
pub const PYTHON: &str = "python ";

pub fn cases(cpus: [usize; 2]) -> Vec<(Part, Case)> {
    use Bound::{AtMost, Faster};
    let job = |subject: &str, experiment: &str, size, milliseconds| Job {
        subject: subject.into(),
        experiment: experiment.into(),
        variant: if size == crate::frames::FRAME { "frames" } else { "" }.into(),
        size,
        cpus,
        duration: Duration::from_millis(milliseconds),
        ..Job::default()
    };
    let subjects = [
        "nearwire",
        "Pipe",
        "Pipe?unpinned",
        "pyzmq",
        "pyzmq?unpinned",
        "iceoryx2",
        "iceoryx2?poll",
    ];
    let python = |title: &str, experiment, size, milliseconds, goals: &[(&str, f64)]| {
        let job = |subject| job(&format!("{PYTHON}{subject}"), experiment, size, milliseconds);
        let goal =
            |&(peer, times): &_| Goal { peer: format!("{PYTHON}{peer}"), bound: Faster(times) };
        let (jobs, goals) = (subjects.map(job).into(), goals.iter().map(goal).collect());
        (Part::Python, Case { title: title.into(), jobs, goals })
    };
    let cpp = Case {
        title: "C++ round trip, 32 B".into(),
        jobs: [CPP, RUST, "shm"].map(|subject| job(subject, "pingpong", 32, 40)).into(),
        goals: vec![Goal { peer: RUST.into(), bound: AtMost(1.15) }],
    };
    let frames = [("pyzmq", 5.0), ("iceoryx2", 1.0)];
    vec![
        python("Python round trip, 64 B", "pingpong", 64, 100, &[("Pipe", 10.0), ("pyzmq", 20.0)]),
        python("Python stream, 64 B", "stream", 64, 100, &[("pyzmq", 2.0)]),
        python("Python 1080p frames", "stream", crate::frames::FRAME, 400, &frames),
        (Part::Cpp, cpp),
    ]
}

/// Becomes the program that does the job.
pub fn work(job: &Job) -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut command;
    if job.subject == CPP {
        command = Command::new(root.join("target/cmake/bin/round_trips"));
        let numbers = [job.size, job.duration.as_millis() as usize, job.cpus[0], job.cpus[1]];
        command.args(numbers.map(|number| number.to_string()));
    } else {
        command = Command::new(root.join("target/venv/bin/python"));
        command.arg("-B").arg(root.join("peers/python/worker.py")).arg(serde_json::to_string(job)?);
        // NumPy's idle threads would spin at first.
        command.env("OPENBLAS_NUM_THREADS", "1");
    }
    Err(command.exec()).context("cannot start the round; run scripts/build")
}
