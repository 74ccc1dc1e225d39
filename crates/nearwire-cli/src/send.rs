//! `nearwire send`.

use anyhow::Result;
use nearwire::{Address, Sender};

use crate::input::Messages;

#[derive(clap::Args)]
pub struct Args {
    /// Where to send, such as shm://demo or unix:///tmp/demo.sock
    address: String,
    #[command(flatten)]
    messages: Messages,
}

pub fn run(args: &Args) -> Result<()> {
    let address = Address::parse(&args.address)?;
    // Read before opening: a sender that comes and goes ends `nearwire recv`.
    let input = args.messages.prepare(&address)?;
    let mut tx = Sender::open(&address)?;
    input.each(|message| Ok(tx.send(message)?))?;
    // A queue keeps its messages for a receiver that may come much later.
    Ok(if address.scheme().capabilities().persistent { tx.flush() } else { tx.drain() }?)
}
