//! Times calls through any broker to workers that echo. Clients and workers are threads.

use std::sync::{Barrier, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;

use crate::machine::proc;
use crate::results::job::{Job, Sample};
use crate::results::latency::{Latency, Recorder};

/// How many workers there are in the part `many`.
pub(super) const WORKERS: usize = 8;
/// The most calls in a round of one client.
const MOST_CALLS: u32 = 10_000;

/// The way to a running broker.
pub trait Broker: Clone + Send + Sync + 'static {
    /// Connects the client of this number. Each use of the result sends a request of `size` bytes,
    /// and says whether the reply was the same.
    fn client(&self, number: u64, size: usize) -> Result<impl FnMut(&[u8]) -> Result<bool>>;

    /// Connects a worker. Each use of the result answers one request with itself.
    fn worker(&self, size: usize) -> Result<impl FnMut() -> Result<()>>;
}

/// Does a job of the part `echo` or `many`. `pid` is the broker's process. Without one, the broker
/// is the user's, and has its workers already.
pub fn measure(job: &Job, broker: &impl Broker, pid: Option<u32>) -> Result<Sample> {
    if pid.is_some() {
        let workers = if job.variant == "echo" { 1 } else { WORKERS };
        (0..workers).try_for_each(|_| start_worker(broker.clone(), job.size))?;
    }
    let clients = job.number("connections").max(1);
    let (all_warm, go) = (Barrier::new(clients as usize + 1), Barrier::new(clients as usize + 1));
    let client = |number: u64| {
        let mut request = vec![0; job.size];
        fastrand::Rng::with_seed(number).fill(&mut request);
        let warm_call = broker
            .client(number, job.size)
            .and_then(|mut call| call_for(job.duration / 4, &mut call, &mut request).map(|_| call));
        // A client that has failed waits too, or the others would wait for it for ever.
        all_warm.wait();
        go.wait();
        let mut call = warm_call?;
        anyhow::Ok((call_for(job.duration, &mut call, &mut request)?, Instant::now()))
    };
    let broker_cpu = || pid.map(proc::cpu_ns).transpose();
    std::thread::scope(|scope| {
        let threads = (0..clients).map(|number| scope.spawn(move || client(number))).collect_vec();
        all_warm.wait();
        let (cpu_before, start) = (broker_cpu(), Instant::now());
        go.wait();
        let (mut latency, mut end) = (Latency::default(), start);
        for thread in threads {
            let (times, finished) = thread.join().map_err(|_| anyhow!("a client panicked"))??;
            latency.add(&times);
            end = end.max(finished);
        }
        let count = latency.count();
        let cpu_ns = broker_cpu()?.zip(cpu_before?).map(|(after, before)| after - before);
        let sample = Sample::new((end - start).as_nanos() as f64 / count as f64, count);
        Ok(sample.with_latency(latency).with("cpu_ns", cpu_ns.map(|ns| ns / count as f64)))
    })
}

/// Returns once the worker has connected. It echoes until this process ends.
fn start_worker(broker: impl Broker, size: usize) -> Result<()> {
    let (tx, connected) = mpsc::channel();
    std::thread::spawn(move || match broker.worker(size) {
        Ok(mut echo) => {
            let _ = tx.send(Ok(()));
            while echo().is_ok() {}
        }
        Err(error) => drop(tx.send(Err(error))),
    });
    connected.recv()?
}

/// Makes calls for `time`, and at least three. It gives how long each took.
fn call_for(
    time: Duration,
    mut call: impl FnMut(&[u8]) -> Result<bool>,
    request: &mut [u8],
) -> Result<Latency> {
    let (start, mut times) = (Instant::now(), Recorder::default());
    for count in (0..MOST_CALLS).take_while(|&count| count < 3 || start.elapsed() < time) {
        request[..4].copy_from_slice(&count.to_ne_bytes());
        let sent = Instant::now();
        ensure!(call(request)?, "a reply differs from its request");
        times.record(sent.elapsed().as_nanos() as u64);
    }
    Ok(times.finish())
}
