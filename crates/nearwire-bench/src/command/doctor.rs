//! The report behind `nearwire doctor`: what works here, and what limits it.

use std::time::Duration;

use nearwire::{Receiver, Scheme, Sender};
use nearwire_wire::units::format_size;

use crate::machine::{facts, limits};
use crate::table;

/// Sends a message over `address`, and gives the longest that it allows.
fn probe(address: &str) -> nearwire::Result<usize> {
    let (mut tx, mut rx) = match address.strip_suffix("://NAME") {
        None => nearwire::channel(address)?,
        Some(scheme) => {
            let rx = Receiver::open(format!("{scheme}://nearwire-doctor-{}", std::process::id()))?;
            (Sender::open(rx.address())?, rx)
        }
    };
    tx.send_timeout(b"probe", Duration::from_secs(1))?;
    rx.recv_timeout(Duration::from_secs(1)).map(|_| tx.max_message())
}

/// Tries every scheme, and reads the limits. It changes no setting.
pub fn report() -> String {
    let schemes = Scheme::ALL.iter().map(|scheme| scheme.capabilities().name);
    let mut tried = vec![vec!["scheme".into(), "here".into()]];
    for address in schemes.chain(["shm://NAME", "shm?memory=posix"]) {
        let outcome = match probe(address) {
            Ok(longest) => format!("works, with messages of up to {}", format_size(longest)),
            Err(error) => format!("FAILS: {}", error.to_string().replace("\n  ", "; ")),
        };
        tried.push(vec![address.into(), outcome]);
    }

    let titles = ["setting", "now", "limits"].map(String::from);
    let limits: Vec<_> = [titles].into_iter().chain(limits::list()).map(Vec::from).collect();
    format!(
        "{}\n\n{}\n{}\n\
         Raise a dotted setting with `sudo sysctl -w NAME=VALUE`, and a ulimit in the shell that starts\n\
         the program. Enlarge /dev/shm with `mount -o remount,size=2G /dev/shm` or Docker's --shm-size.\n",
        facts::summary(),
        table::layout(&tried, 2),
        table::layout(&limits, 3),
    )
}
