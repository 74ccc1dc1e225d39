//! `nearwire send`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nearwire::{Address, Sender};
use nearwire_wire::units::format_size;

#[derive(clap::Args)]
pub struct Args {
    /// Where to send, such as shm://demo or unix:///tmp/demo.sock
    address: String,
    /// The messages. With none and no --file, each line of standard input is one
    #[arg(value_name = "MESSAGE", allow_negative_numbers = true)]
    messages: Vec<OsString>,
    /// Send a whole file as one message, after the others
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,
}

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub fn run(args: &Args) -> Result<()> {
    let address = Address::parse(&args.address)?;
    let limit = address.message_limit();
    // Read before opening: a sender that comes and goes ends `nearwire recv`.
    let read = |path| read_file(path, limit).with_context(|| format!("cannot send {path:?}"));
    let file = args.file.as_ref().map(read).transpose()?;
    let mut tx = Sender::open(&address)?;
    for message in args.messages.iter().map(|message| message.as_bytes()).chain(file.as_deref()) {
        tx.send(message)?;
    }
    if args.messages.is_empty() && file.is_none() {
        send_lines(&mut tx)?;
    }
    // A queue keeps its messages for a receiver that may come much later.
    Ok(if address.scheme().capabilities().persistent { tx.flush() } else { tx.drain() }?)
}

fn read_file(path: &PathBuf, limit: usize) -> Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let over = || format!("it is over the limit of {} (?max_message)", format_size(limit));
    ensure!(file.metadata()?.len() <= limit as u64, over());
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= limit, over());
    Ok(bytes)
}

fn send_lines(tx: &mut Sender) -> Result<()> {
    let limit = tx.address().message_limit();
    let (mut input, mut buffer) = (io::stdin().lock(), Vec::new());
    for number in 1u64.. {
        buffer.clear();
        // One byte more than a mark, the longest message and CRLF.
        let mut line = input.by_ref().take(limit as u64 + 6);
        line.read_until(b'\n', &mut buffer).context("cannot read standard input")?;
        let line = buffer.strip_prefix(BYTE_ORDER_MARK).filter(|_| number == 1).unwrap_or(&buffer);
        if line.is_empty() {
            break;
        }
        let line = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line);
        ensure!(
            line.len() <= limit,
            "line {number} is over the limit of {} (?max_message)",
            format_size(limit)
        );
        tx.send(line)?;
    }
    Ok(())
}
