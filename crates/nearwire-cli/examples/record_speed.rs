//! Measures `nearwire record` and `nearwire replay`, for `docs/speed.md`. It needs 6 GB in `TMPDIR`.
//!
//! ```sh
//! cargo build --release -p nearwire-cli --bins --examples
//! target/release/examples/record_speed [frames] [compressed] [small] [gaps]
//! ```

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nearwire::{Publisher, Subscriber};
use nearwire_bench::table;
use rustix::process::{Pid, Signal, kill_process};

const WIDTH: usize = 1920;
const FRAME: usize = WIDTH * 1080 * 3;
const SMALL: [u8; 64] = [7; 64];
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    let parts: Vec<_> = std::env::args().skip(1).collect();
    let is_wanted = |part: &str| parts.is_empty() || parts.iter().any(|it| it == part);
    let folder = tempfile::tempdir()?;
    let bench = Bench {
        program: std::env::current_exe()?.with_file_name("../nearwire"),
        file: folder.path().join("speed.mcap"),
        topic: format!("shm://record-speed-{}", std::process::id()),
    };
    if is_wanted("frames") {
        bench.frames("random", &random_frames(), 15, &[])?;
        bench.frames("camera-like", &camera_frames(), 15, &[])?;
    }
    if is_wanted("compressed") {
        bench.frames("camera-like, lz4", &camera_frames(), 5, &["--compress", "lz4"])?;
        bench.frames("camera-like, zstd", &camera_frames(), 5, &["--compress", "zstd"])?;
    }
    if is_wanted("small") {
        bench.small_at_a_million()?;
        bench.small_unpaced()?;
    }
    if is_wanted("gaps") {
        bench.gaps()?;
    }
    Ok(())
}

fn random_frames() -> Vec<Vec<u8>> {
    let frame = |seed| {
        let mut frame = vec![0; FRAME];
        fastrand::Rng::with_seed(seed).fill(&mut frame);
        frame
    };
    (0..4).map(frame).collect()
}

/// A smooth gradient, with a sensor's noise in the two lowest bits.
fn camera_frames() -> Vec<Vec<u8>> {
    let mut frames = random_frames();
    for (at, byte) in frames.iter_mut().flat_map(|frame| frame.iter_mut().enumerate()) {
        let (x, y, colour) = (at / 3 % WIDTH, at / 3 / WIDTH, at % 3);
        *byte = (x / 24 + y / 12 + colour * 30) as u8 + *byte % 4;
    }
    frames
}

fn sleep_until(time: Instant) {
    std::thread::sleep(time.saturating_duration_since(Instant::now()));
}

struct Bench {
    program: PathBuf,
    file: PathBuf,
    topic: String,
}

impl Bench {
    /// Records what `publish` sends, and prints how that went.
    fn record(
        &self,
        title: &str,
        options: &str,
        flags: &[&str],
        publish: impl FnOnce(&mut Publisher) -> Result<u64>,
    ) -> Result<()> {
        let _ = std::fs::remove_file(&self.file);
        let mut command = Command::new(&self.program);
        command.args(["record", &format!("{}{options}", self.topic), "--out"]).arg(&self.file);
        let recorder = command.args(flags).stderr(Stdio::piped()).spawn();
        let recorder =
            recorder.with_context(|| format!("cannot run {}", self.program.display()))?;
        let mut publisher = Publisher::open(&self.topic)?;
        publisher.wait_for_subscribers_timeout(1, TIMEOUT)?;

        let start = Instant::now();
        let sent = publish(&mut publisher);
        let (sending, usage) = (start.elapsed(), usage_of(&recorder));
        publisher.close()?;
        kill_process(Pid::from_child(&recorder), Signal::INT)?;
        let output = recorder.wait_with_output()?;
        let (cpu_seconds, peak_bytes) = usage?;
        let errors = String::from_utf8_lossy(&output.stderr);
        let gaps = errors.lines().find_map(|line| line.split_once(" lacks ")).map(|(_, gaps)| gaps);
        ensure!(output.status.success() || gaps.is_some(), "record failed: {errors}");
        println!(
            "{title}: {} a second, missed {}; {} of a CPU, {} of memory, a file of {}, finished {} later",
            table::count(sent? as f64 / sending.as_secs_f64()),
            gaps.unwrap_or("none"),
            table::percent(cpu_seconds / sending.as_secs_f64()),
            table::bytes(peak_bytes),
            table::bytes(self.file.metadata()?.len() as f64),
            table::time((start.elapsed() - sending).as_nanos() as f64),
        );
        Ok(())
    }

    /// Replays the file, and gives the time at which each of its messages arrived.
    fn replay(&self, flags: &[&str]) -> Result<Vec<Instant>> {
        let mut subscriber = Subscriber::open(format!("{}?overflow=block", self.topic))?;
        let mut player =
            Command::new(&self.program).arg("replay").arg(&self.file).args(flags).spawn()?;
        let arrivals = std::iter::from_fn(|| subscriber.recv_timeout(TIMEOUT).ok());
        let arrivals = arrivals.map(|_| Instant::now()).collect();
        ensure!(player.wait()?.success(), "replay failed");
        Ok(arrivals)
    }

    fn frames(&self, title: &str, frames: &[Vec<u8>], seconds: u32, flags: &[&str]) -> Result<()> {
        self.record(&format!("1080p, {title}"), "", flags, |publisher| {
            let start = Instant::now();
            for (number, frame) in (1..=60 * seconds).zip(frames.iter().cycle()) {
                publisher.send(frame)?;
                sleep_until(start + Duration::from_secs(number.into()) / 60);
            }
            Ok((60 * seconds).into())
        })
    }

    fn small_at_a_million(&self) -> Result<()> {
        const COUNT: u64 = 10_000_000;
        self.record("64 B, one each microsecond", "", &[], |publisher| {
            let start = Instant::now();
            for number in 0..COUNT {
                while start.elapsed() < Duration::from_micros(number) {}
                publisher.send(&SMALL)?;
            }
            Ok(COUNT)
        })
    }

    fn small_unpaced(&self) -> Result<()> {
        const COUNT: u64 = 10_000_000;
        self.record("64 B, unpaced, with overflow=block", "?overflow=block", &[], |publisher| {
            (0..COUNT).try_for_each(|_| publisher.send(&SMALL))?;
            Ok(COUNT)
        })?;
        let arrivals = self.replay(&["--speed", "max"])?;
        ensure!(arrivals.len() as u64 == COUNT, "{} messages were replayed", arrivals.len());
        let seconds = (arrivals[arrivals.len() - 1] - arrivals[0]).as_secs_f64();
        println!(
            "64 B, replayed at --speed max: {} a second",
            table::count(COUNT as f64 / seconds)
        );
        Ok(())
    }

    fn gaps(&self) -> Result<()> {
        const COUNT: u64 = 1000;
        self.record("64 B, 0.1 to 10 ms apart", "", &[], |publisher| {
            let mut random = fastrand::Rng::with_seed(1);
            for _ in 0..COUNT {
                std::thread::sleep(Duration::from_micros(random.u64(100..10_000)));
                publisher.send(&SMALL)?;
            }
            Ok(COUNT)
        })?;
        let file = std::fs::read(&self.file)?;
        let times = mcap::MessageStream::new(&file)?.map(|message| Ok(message?.log_time));
        let (recorded, arrivals) = (times.collect::<Result<Vec<_>>>()?, self.replay(&[])?);
        ensure!(arrivals.len() == recorded.len(), "{} messages were replayed", arrivals.len());
        let error = |(recorded, arrived): (&[u64], &[Instant])| {
            (recorded[1] - recorded[0]).abs_diff((arrived[1] - arrived[0]).as_nanos() as u64)
        };
        let mut errors: Vec<_> = recorded.windows(2).zip(arrivals.windows(2)).map(error).collect();
        errors.sort_unstable();
        let [median, p99] = [50, 99].map(|at| table::time(errors[errors.len() * at / 100] as f64));
        println!("the time between two replayed messages is off by {median}, and {p99} at p99");
        Ok(())
    }
}

/// The CPU time that a process has used in seconds, and the most memory that it has had in bytes.
fn usage_of(process: &Child) -> Result<(f64, f64)> {
    let folder = PathBuf::from(format!("/proc/{}", process.id()));
    let first_number = |text: &str| text.split_whitespace().next()?.parse::<f64>().ok();
    let mut nanoseconds = 0.0;
    for task in folder.join("task").read_dir()? {
        let times = std::fs::read_to_string(task?.path().join("schedstat"))?;
        nanoseconds += first_number(&times).context("no CPU time")?;
    }
    let status = std::fs::read_to_string(folder.join("status"))?;
    let peak = status.split_once("VmHWM:").and_then(|(_, rest)| first_number(rest));
    Ok((nanoseconds / 1e9, peak.context("no peak of memory")? * 1024.0))
}
