//! The rounds that run in Python or C++. `scripts/build` makes what they need.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use nearwire_bench::{Job, machine::cpus, worker::busy_loop};
use rustix::process::{Signal, set_parent_process_death_signal};

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

pub fn run_cpp(job: &Job) -> Result<()> {
    let mut command = Command::new(format!("{CHECKOUT}/target/cmake/bin/round_trips"));
    let numbers = [job.size, job.duration.as_millis() as usize, job.cpus[0], job.cpus[1]];
    exec(command.args(numbers.map(|number| number.to_string())))
}

pub fn run_python(job: &Job) -> Result<()> {
    // This lasts through the `exec`, and so do the busy loops.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if job.number("pairs") > 0 {
        // With more CPUs to spread over, the pairs and the loops would not compete.
        cpus::confine(&job.cpus)?;
        (0..job.number("loops")).try_for_each(|_| busy_loop::start(&job.cpus))?;
    }
    let mut command = Command::new(format!("{CHECKOUT}/target/venv/bin/python"));
    command.arg("-B").arg(format!("{CHECKOUT}/peers/python/worker.py"));
    // NumPy's idle threads would spin at first.
    exec(command.arg(serde_json::to_string(job)?).env("OPENBLAS_NUM_THREADS", "1"))
}

/// Replaces this process with the program, which prints the round's outcome itself.
fn exec(command: &mut Command) -> Result<()> {
    Err(command.exec()).context("cannot start the round; run scripts/build")
}
