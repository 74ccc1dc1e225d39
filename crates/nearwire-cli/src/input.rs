//! Where messages come from: arguments, a file, or standard input.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nearwire::Address;
use nearwire_wire::units::format_size;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(clap::Args)]
pub struct Messages {
    /// The messages. With none and no --file, each line of standard input is one
    #[arg(value_name = "MESSAGE", allow_negative_numbers = true)]
    messages: Vec<OsString>,
    /// Send a whole file as one message, after the others
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,
}

/// Messages whose file has been read.
pub struct Input<'a> {
    arguments: &'a [OsString],
    file: Option<Vec<u8>>,
    limit: usize,
}

impl Messages {
    pub fn prepare(&self, address: &Address) -> Result<Input<'_>> {
        let limit = address.message_limit();
        let read = |path| read_file(path, limit).with_context(|| format!("cannot send {path:?}"));
        Ok(Input {
            arguments: &self.messages,
            file: self.file.as_deref().map(read).transpose()?,
            limit,
        })
    }
}

impl Input<'_> {
    pub fn each(&self, mut send: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        if self.arguments.is_empty() && self.file.is_none() {
            return each_line(self.limit, send);
        }
        let arguments = self.arguments.iter().map(|message| message.as_bytes());
        arguments.chain(self.file.as_deref()).try_for_each(&mut send)
    }
}

fn read_file(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    ensure!(file.metadata()?.len() <= limit as u64, over(limit));
    read_all(file, limit)
}

pub fn read_all(from: impl Read, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= limit, over(limit));
    Ok(bytes)
}

fn over(limit: usize) -> String {
    format!("it is over the limit of {} (?max_message)", format_size(limit))
}

fn each_line(limit: usize, mut send: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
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
        send(line)?;
    }
    Ok(())
}
