//! What signals do to `serve` and `broker`, and what systemd is told of it.

use anyhow::{Context, Result};
use nearwire_net::{State, Stopper, notify};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::error::report;

/// Collects the signals from before the server starts, so that an early one is not lost.
pub struct ServerSignals {
    stops: Signals,
    others: Signals,
}

impl ServerSignals {
    pub fn catch() -> Result<Self> {
        let catch = |numbers: &[i32]| Signals::new(numbers).context("cannot catch signals");
        Ok(Self { stops: catch(&[SIGINT, SIGTERM])?, others: catch(&[SIGHUP, SIGUSR1, SIGUSR2])? })
    }

    /// Tells systemd that the server is ready, and acts on signals from now on:
    ///
    /// - SIGTERM and SIGINT each use `stopper` once.
    /// - SIGHUP calls `reopen_logs`, then `reload`. That changes nothing if it fails, and otherwise
    ///   gives the names of the changed settings that only a restart applies.
    /// - SIGUSR1 calls `reopen_logs`.
    /// - SIGUSR2 does nothing.
    ///
    /// The two functions run on a thread of their own, so they may wait for a disk.
    pub fn forward_to(
        self,
        stopper: Stopper,
        mut reload: impl FnMut() -> Result<Vec<&'static str>> + Send + 'static,
        mut reopen_logs: impl FnMut() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let Self { mut stops, mut others } = self;
        tell_systemd(State::Ready);
        let stopping = stopper.clone();
        spawn(move || {
            for _ in stops.forever() {
                // Nothing is printed here, since a full standard error must not hold up a stop.
                let _ = notify(State::Stopping);
                stopper.stop();
            }
        })?;
        spawn(move || {
            for signal in others.forever() {
                if let SIGHUP | SIGUSR1 = signal
                    && let Err(error) = reopen_logs()
                {
                    report(format_args!("cannot reopen the logs: {error:#}"));
                }
                if signal == SIGHUP && stopping.count() == 0 {
                    tell_systemd(State::Reloading);
                    report_reload(reload());
                    if stopping.count() == 0 {
                        tell_systemd(State::Ready);
                    }
                }
            }
        })
    }
}

fn report_reload(outcome: Result<Vec<&str>>) {
    match outcome {
        Ok(unapplied) if unapplied.is_empty() => report("reloaded the settings"),
        Ok(unapplied) => report(format_args!(
            "reloaded the settings, except for what needs a restart: {}",
            unapplied.join(", ")
        )),
        Err(error) => report(format_args!("cannot reload, so the old settings stay: {error:#}")),
    }
}

fn tell_systemd(state: State) {
    if let Err(error) = notify(state) {
        report(error);
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("signals".into());
    thread.spawn(work).map(drop).context("cannot start a thread")
}
