//! `nearwire work`.

use std::ffi::OsString;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::value_parser;
use nearwire::embed::{Source, interruptible, queue_status};
use nearwire::{Address, ErrorKind, Message, Receiver, Scheme};
use nearwire_wire::units::parse_duration;
use rustix::process::{Resource, getrlimit};

use crate::error::{Usage, report};
use crate::failed_jobs::FailedJobs;
use crate::job::{self, Outcome};
use crate::stop;

/// With `--until-empty`, how often a worker that has no job looks whether any is left.
const EMPTY_CHECK: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// The queue, such as file:///var/tmp/jobs.queue
    address: String,
    /// Run up to N commands at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024))]
    jobs: u16,
    /// Put a job aside when it fails for the Nth time
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=256))]
    attempts: u32,
    /// End a command that runs for longer, such as 30s or 5min
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// Where a job goes after its last attempt [default: the queue's path with .failed added]
    #[arg(long, value_name = "ADDRESS")]
    failed: Option<String>,
    /// End when no job is left
    #[arg(long)]
    until_empty: bool,
    /// Run for each job, which is its input. Exit status 0 means that the job is done
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    stop::catch();
    let address = Address::parse(&args.address)?;
    if address.scheme() != Scheme::File {
        let cause = "only a file:// queue keeps a job until it is done";
        return Err(Usage(anyhow!("{}: {cause}", address.redacted())).into());
    }
    // A job takes four descriptors. Commands inherit the limit, so it is raised only if it must be.
    let needed = 4 * u64::from(args.jobs) + 32;
    if getrlimit(Resource::Nofile).current.is_some_and(|limit| limit < needed) {
        nearwire_net::raise_descriptor_limit();
    }
    let work = Work {
        args,
        rx: Receiver::open(&address)?.into(),
        failed: FailedJobs::new(args.failed.as_deref(), &address)?.into(),
        kept: Mutex::default(),
        has_lost: false.into(),
        is_over: false.into(),
        address,
    };
    let ended = std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, || work.run_jobs());
        let workers: Vec<_> = (0..args.jobs).map(start).collect();
        work.is_over.fetch_or(workers.iter().any(Result::is_err), Relaxed);
        let join = |worker: io::Result<ScopedJoinHandle<'_, _>>| {
            worker?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        workers.into_iter().try_for_each(join)
    });

    let kept = std::mem::take(&mut *lock(&work.kept));
    // Dropping a job would mark it done, so each gets its `nack` whatever becomes of the others'.
    let returned: Vec<_> = kept.iter().map(Message::nack).collect();
    ended?;
    returned.into_iter().collect::<Result<(), _>>()?;
    let queue = work.address.redacted();
    ensure!(kept.is_empty(), "{queue}: jobs that could not be put aside are still in the queue");
    ensure!(!work.has_lost.into_inner(), "{queue}: damaged jobs were lost");
    Ok(())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the workers' threads share.
struct Work<'a> {
    args: &'a Args,
    address: Address,
    rx: Mutex<Receiver>,
    failed: Mutex<FailedJobs>,
    /// Jobs that have had their last attempt, and could not be put aside. While they are held here
    /// they stay in the queue, and do not come again.
    kept: Mutex<Vec<Message>>,
    has_lost: AtomicBool,
    /// Whether a worker has failed or found the queue empty, which makes the others end too.
    is_over: AtomicBool,
}

impl Work<'_> {
    fn is_ending(&self) -> bool {
        stop::is_requested() || self.is_over.load(Relaxed)
    }

    fn run_jobs(&self) -> Result<()> {
        let run_all = || {
            while let Some(job) = self.next_job()? {
                self.run_job(job)?;
            }
            Ok(())
        };
        run_all().inspect_err(|_| self.is_over.store(true, Relaxed))
    }

    /// Waits for a job. `None` when it is time to end.
    fn next_job(&self) -> Result<Option<Message>> {
        let mut rx = lock(&self.rx);
        let timeout = self.args.until_empty.then_some(EMPTY_CHECK);
        while !self.is_ending() {
            let error = match interruptible(|| self.is_ending(), || rx.take(timeout)) {
                Ok(job) => return Ok(Some(job)),
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::TimedOut if self.args.until_empty && self.is_empty()? => {
                    self.is_over.store(true, Relaxed);
                }
                ErrorKind::TimedOut => {}
                // The records after a damaged one still come.
                ErrorKind::Corrupt => {
                    report(error);
                    self.has_lost.store(true, Relaxed);
                }
                _ => return Err(error.into()),
            }
        }
        Ok(None)
    }

    /// False while a job runs, or waits for its next attempt.
    fn is_empty(&self) -> Result<bool> {
        let (kept, status) = (lock(&self.kept).len(), queue_status(&self.address)?);
        Ok(status.messages <= kept as u64 && !status.is_damaged)
    }

    fn run_job(&self, job: Message) -> Result<()> {
        let Args { command, timeout, attempts, .. } = self.args;
        let failure = match job::run(command, &job, *timeout) {
            Ok(Outcome::Exited(status)) if status.success() => return Ok(job.ack()?),
            Ok(Outcome::Exited(status)) => status.to_string(),
            Ok(Outcome::TimedOut) => "out of time".into(),
            Err(error) => return job.nack().map_err(Into::into).and(Err(error)),
        };
        let attempt = job.deliveries();
        let what = format!("a job failed ({failure}) in attempt {attempt} of {attempts}");
        if attempt < *attempts {
            report(what);
            return Ok(job.nack()?);
        }
        let mut failed = lock(&self.failed);
        match failed.put(&job) {
            Ok(()) => {
                report(format_args!("{what}, and went to {}", failed.place()));
                job.ack()?;
            }
            Err(error) => {
                report(format_args!("{what}, and stays in the queue: {error}"));
                lock(&self.kept).push(job);
            }
        }
        Ok(())
    }
}
