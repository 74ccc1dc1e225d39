//! `nearwire send`.

use anyhow::Result;
use nearwire::embed::interruptible;
use nearwire::{Address, ErrorKind, Sender};

use crate::input::{Input, Limit, Messages};
use crate::stop;

#[derive(clap::Args)]
pub struct Args {
    /// Where to send, such as shm://demo or unix:///tmp/demo.sock
    address: String,
    #[command(flatten)]
    messages: Messages,
}

pub fn run(args: &Args) -> Result<()> {
    stop::catch();
    let address = Address::parse(&args.address)?;
    let input = args.messages.prepare(Limit::of(&address))?;
    let mut tx = stop::during(|| Sender::open(&address))?;
    match deliver(&mut tx, &input) {
        Ok(()) => Ok(tx.close()?),
        Err(error) => {
            interruptible(stop::is_requested, || tx.abort());
            Err(error)
        }
    }
}

fn deliver(tx: &mut Sender, input: &Input<'_>) -> Result<()> {
    let limit = Limit::of(tx.address()).at_most(tx.max_message());
    input.each(limit, |message| stop::during(|| tx.send(message)))?;
    // A queue keeps its messages for a receiver that may come much later.
    let is_queue = tx.address().scheme().capabilities().persistent;
    stop::during(|| match if is_queue { tx.flush() } else { tx.drain() } {
        // A sandbox may not show what has been taken. The close then finds out all that it can.
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
        taken => taken,
    })?;
    stop::check()
}
