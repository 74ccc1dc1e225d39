//! Aeron IPC, measured by the Java program in `peers/java`, which `scripts/install` builds. The
//! subject's option says how it sends: `offer` or `claim`.

use std::io::Write;
use std::net::TcpStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nearwire_bench::machine::cpus;
use nearwire_bench::results::job::{Job, START_SERVER, Sample};
use nearwire_bench::results::subject::options;
use nearwire_bench::worker::subprocess::{Subprocess, free_ports, program};

const BUILT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/java");

/// Has the running program take one round.
pub fn measure(job: &Job) -> Result<Sample> {
    if job.variant == START_SERVER {
        return start_server(job);
    }
    let (port, _pid) = job.address.split_once(' ').context("Aeron has not been started")?;
    let mut server = TcpStream::connect(("127.0.0.1", port.parse()?))?;
    writeln!(server, "{}", job.duration.as_nanos())?;
    let ns: f64 = std::io::read_to_string(server)?.parse().context("Aeron's round failed")?;
    Ok(Sample::default().with("ns", ns))
}

/// Leaves the program running, warmed up for this job's work. It exits with the benchmark.
fn start_server(job: &Job) -> Result<Sample> {
    ensure!(Path::new(BUILT).is_dir(), "Aeron is not installed; run scripts/install");
    // The media driver clears the buffers behind the receiver. On the sender's CPU, that work
    // slows a stream of small messages by a third.
    let mut for_driver = cpus::allowed()?;
    for_driver.retain(|&cpu| cpu != job.cpus[0]);
    cpus::confine(&for_driver)?;
    let [port] = free_ports()?;
    let benchmark = std::os::unix::process::parent_id();
    let mut java = program("java")?;
    java.args(["--add-opens=java.base/jdk.internal.misc=ALL-UNNAMED", "-XX:-UsePerfData"]);
    // Shared memory that is named after the round's directory is removed with it.
    let directory = std::env::temp_dir();
    let name = directory.file_name().context("the temporary directory has no name")?;
    java.arg(format!("-Daeron.dir=/dev/shm/{}", name.display()));
    java.args(["-cp", &format!("{BUILT}:{BUILT}/*"), "Rounds"]);
    java.args([&job.experiment, options(&job.subject)]);
    java.args([job.size, job.cpus[0], job.cpus[1]].map(|number| number.to_string()));
    java.args([port.to_string(), benchmark.to_string()]);
    Ok(Subprocess::serve(&mut java, port)?.leave_running(port))
}
