//! The programs that make the load, and what they report.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::worker::subprocess::{Subprocess, program};

/// How many requests HTTP/2 has under way on each connection.
pub const STREAMS: u64 = 8;

/// A script that prints wrk's counts. It runs only at the end, so it does not slow wrk.
const WRK_REPORT: &str = r#"done = function(s)
    local e = s.errors
    print("tally", s.requests, e.connect + e.read + e.write + e.status + e.timeout, s.duration)
end"#;

#[derive(Debug, PartialEq)]
pub struct Tally {
    pub requests: f64,
    pub failed: f64,
    pub ns: f64,
}

/// The program that makes the load in a part of the experiment.
pub fn of(part: &str) -> Option<&'static str> {
    match part {
        "keep-alive" | "https" => Some("wrk"),
        "close" | "old keep-alive" => Some("ab"),
        "http2" => Some("h2load"),
        _ => None,
    }
}

/// Runs the client `name` for `time`. Only ab can do without `keep_alive`.
pub fn run(
    name: &str,
    keep_alive: bool,
    connections: u64,
    url: &str,
    time: Duration,
) -> Result<Tally> {
    let mut command = program(name)?;
    command.arg(format!("-c{connections}")).env("LC_ALL", "C");
    match name {
        "wrk" => {
            std::fs::write("report.lua", WRK_REPORT)?;
            command.args(["-t1", "-d100h", "--timeout=30s", "-s", "report.lua"])
        }
        "ab" => {
            let most = (time.as_secs_f64() * 2e6) as u64 + connections;
            command.args(["-q", "-r", "-d", "-S", "-n", &most.to_string()]);
            command.args(keep_alive.then_some("-k"))
        }
        _ => command.args([format!("-m{STREAMS}"), format!("-D{}ms", time.as_millis())]),
    };
    let mut client = Subprocess::start(command.arg(url))?;
    // wrk and ab take no time under a second, but both report after Ctrl-C.
    if name != "h2load" {
        client.interrupt_after(time)?;
    }
    let printed = client.finish()?;
    read(name, &printed, time).with_context(|| format!("{name} finished no request: {printed}"))
}

fn read(client: &str, printed: &str, time: Duration) -> Option<Tally> {
    // The numbers on the line that begins with `start`.
    let line = |start: &str| -> Vec<f64> {
        let rest = printed.lines().find_map(|line| line.strip_prefix(start)).unwrap_or_default();
        rest.split_whitespace().filter_map(|word| word.parse().ok()).collect()
    };
    let one = |start| line(start).first().copied();
    let tally = match (client, &line("tally")[..], &line("requests:")[..]) {
        ("wrk", &[requests, failed, micros], _) => Tally { requests, failed, ns: micros * 1e3 },
        ("h2load", _, &[_, _, requests, _, failed, ..]) => {
            Tally { requests, failed, ns: time.as_nanos() as f64 }
        }
        _ => Tally {
            requests: one("Complete requests:")?,
            failed: one("Failed requests:")? + one("Non-2xx responses:").unwrap_or(0.0),
            ns: one("Time taken for tests:")? * 1e9,
        },
    };
    Some(tally).filter(|tally| tally.requests > 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_clients_failures_are_read() {
        let ab = "Time taken for tests:   2.000 seconds\nComplete requests:      90\nFailed requests:        3\nNon-2xx responses:      4";
        let h2load =
            "requests: 90 total, 98 started, 90 done, 83 succeeded, 7 failed, 0 errored, 0 timeout";
        let wrk = "x\ntally\t90\t7\t2000000";
        for (client, printed) in [("wrk", wrk), ("ab", ab), ("h2load", h2load)] {
            let tally = read(client, printed, Duration::from_secs(2));
            assert_eq!(tally, Some(Tally { requests: 90.0, failed: 7.0, ns: 2e9 }));
        }
        assert_eq!(read("wrk", "unable to connect", Duration::ZERO), None);
    }
}
