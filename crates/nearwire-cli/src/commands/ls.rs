//! `nearwire ls`.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nearwire::embed::{QueueStatus, queue_status};
use nearwire::{Address, Status};
use nearwire_bench::table;
use nearwire_wire::units::format_count;
use serde_json::json;

use crate::error::{OUTPUT, report};
use crate::stop;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// A queue to look into, such as file:///var/tmp/jobs.queue [default: all shm:// names]
    queue: Option<String>,
    /// Print a JSON array, on one line
    #[arg(long)]
    json: bool,
    /// Look again every second, and add rates
    #[arg(long)]
    watch: bool,
}

/// Messages and drops a second. Each is `None` unless this listing and the last both have the
/// count.
type Rates = [Option<f64>; 2];

pub fn run(args: &Args) -> Result<()> {
    stop::exit_on_signal();
    let (mut before, mut then) = (Vec::new(), Instant::now());
    let redraws = args.watch && !args.json && io::stdout().is_terminal();
    loop {
        let text = match &args.queue {
            Some(queue) => describe_queue(&Address::parse(queue)?, args.json)?,
            None => {
                let (all, now) = (nearwire::names()?, Instant::now());
                let rates =
                    |status: &Status| args.watch.then(|| rates(status, &before, now - then));
                let rows: Vec<_> = all.iter().map(|status| (status, rates(status))).collect();
                let text = if args.json { as_json(&rows) } else { as_table(&rows, args.watch) };
                (before, then) = (all, now);
                text
            }
        };
        let clear = if redraws { "\x1b[H\x1b[2J" } else { "" };
        write!(io::stdout(), "{clear}{text}").context(OUTPUT)?;
        if !args.watch {
            return Ok(());
        }
        std::thread::sleep(INTERVAL);
    }
}

fn describe_queue(queue: &Address, is_json: bool) -> Result<String> {
    let QueueStatus { messages, bytes, room, capacity, is_damaged } = queue_status(queue)?;
    let address = queue.redacted();
    if is_damaged {
        report(format_args!("{address}: a record is damaged, and the later ones are not counted"));
    }
    if is_json {
        let object = json!({
            "address": address, "messages": messages, "bytes": bytes, "room": room, "capacity": capacity,
        });
        return Ok(format!("[{object}]\n"));
    }
    let titles = ["QUEUE", "MESSAGES", "BYTES", "ROOM", "CAPACITY"].map(String::from);
    let row = [address].into_iter().chain([messages, bytes, room, capacity].map(format_count));
    Ok(table::layout(&[titles.into(), row.collect()], 1))
}

fn rates(status: &Status, before: &[Status], elapsed: Duration) -> Rates {
    let before = before.iter().find(|other| other.id == status.id);
    let rate = |count: fn(&Status) -> Option<u64>| {
        Some(count(status)?.saturating_sub(count(before?)?) as f64 / elapsed.as_secs_f64())
    };
    [rate(|status| status.messages), rate(|status| status.drops)]
}

fn kind(status: &Status) -> String {
    format!("{:?}", status.kind).to_lowercase()
}

fn as_json(rows: &[(&Status, Option<Rates>)]) -> String {
    let object = |&(status, rates): &(&Status, Option<Rates>)| {
        let Status { name, pid, peers, messages, backlog, drops, .. } = status;
        let mut object = json!({
            "name": name, "kind": kind(status), "pid": pid, "peers": peers,
            "messages": messages, "backlog": backlog, "drops": drops,
        });
        if let Some([messages, drops]) = rates {
            object["messages_per_second"] = json!(messages);
            object["drops_per_second"] = json!(drops);
        }
        object
    };
    format!("{}\n", rows.iter().map(object).collect::<serde_json::Value>())
}

fn as_table(rows: &[(&Status, Option<Rates>)], watch: bool) -> String {
    let titles =
        ["NAME", "KIND", "PID", "PEERS", "MESSAGES", "BACKLOG", "DROPS", "MESSAGES/S", "DROPS/S"];
    let columns = if watch { titles.len() } else { titles.len() - 2 };
    let mut cells = vec![titles[..columns].iter().map(|&title| title.into()).collect()];
    for (status, rates) in rows {
        let known = [
            Some(format!("shm://{}", status.name)),
            Some(kind(status)),
            status.pid.map(|pid| pid.to_string()),
        ];
        let counts = [status.peers, status.messages, status.backlog, status.drops]
            .map(|count| count.map(format_count));
        let rates = rates.iter().flatten().map(|rate| rate.map(table::count));
        let row = known.into_iter().chain(counts).chain(rates);
        cells.push(row.map(|cell| cell.unwrap_or("-".into())).collect());
    }
    table::layout(&cells, 2)
}
