//! Where messages come from: arguments, a file, or standard input.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nearwire::Address;
use nearwire_wire::text::BYTE_ORDER_MARK;
use nearwire_wire::units::format_size;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::stop;

/// The size of a read.
pub const CHUNK: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Messages {
    /// The messages. With none and no --file, each line of standard input is one
    #[arg(value_name = "MESSAGE", allow_negative_numbers = true)]
    messages: Vec<OsString>,
    /// Send a whole file as one message, after the others
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,
}

/// Messages whose file is open.
pub struct Input<'a> {
    arguments: &'a [OsString],
    file: Option<(&'a Path, File)>,
}

/// The limit on a message's size.
#[derive(Clone, Copy)]
pub struct Limit {
    bytes: usize,
    /// What sets it, in the words of an error.
    source: &'static str,
}

impl Limit {
    pub fn of(address: &Address) -> Self {
        Self { bytes: address.message_limit(), source: "?max_message" }
    }

    /// Lowers the limit to what an open end takes, which may be less than its address allows.
    pub fn at_most(self, bytes: usize) -> Self {
        if bytes < self.bytes {
            Self { bytes, source: "all that this channel takes" }
        } else {
            self
        }
    }

    fn check(self, len: u64) -> Result<()> {
        ensure!(len <= self.bytes as u64, "it is over {self}");
        Ok(())
    }

    /// Adds to a message that is being gathered, unless it would pass the limit.
    pub fn append(self, message: &mut Vec<u8>, more: &[u8]) -> Result<()> {
        self.append_with_slack(message, more, 0)
    }

    /// The same, but allows `slack` more bytes, for a line end or a byte-order mark that is
    /// stripped later.
    fn append_with_slack(self, message: &mut Vec<u8>, more: &[u8], slack: usize) -> Result<()> {
        let len = message.len() + more.len();
        self.check(len.saturating_sub(slack) as u64)?;
        if len > message.capacity() {
            let doubled = (2 * message.capacity()).clamp(len, self.bytes + slack);
            // Near a cap on memory there may be room for the message, and not for twice as much.
            message
                .try_reserve_exact(doubled - message.len())
                .or_else(|_| message.try_reserve_exact(more.len()))
                .map_err(|_| anyhow!("memory ran out after {len} bytes, short of {self}"))?;
        }
        message.extend_from_slice(more);
        Ok(())
    }
}

impl std::fmt::Display for Limit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the limit of {} ({})", format_size(self.bytes), self.source)
    }
}

impl Messages {
    /// Opens `--file`. This comes before the sender is opened, because a sender that fails also
    /// makes its receiver fail.
    pub fn prepare(&self, limit: Limit) -> Result<Input<'_>> {
        let mut file = None;
        if let Some(path) = self.file.as_deref() {
            let opened = open(path, limit).with_context(|| format!("cannot send {path:?}"))?;
            file = Some((path, opened));
        }
        Ok(Input { arguments: &self.messages, file })
    }
}

impl Input<'_> {
    /// Calls `send` with each message. It fails when a signal asks for a [stop].
    pub fn each(&self, limit: Limit, mut send: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut send = |message: &[u8]| stop::check().and_then(|()| send(message));
        if self.arguments.is_empty() && self.file.is_none() {
            return each_line(limit, send);
        }
        let read = |(path, file): &(&Path, File)| {
            read_all(file, limit).with_context(|| format!("cannot send {path:?}"))
        };
        let contents = self.file.as_ref().map(read).transpose()?;
        let arguments = self.arguments.iter().map(|message| message.as_bytes());
        arguments.chain(contents.as_deref()).try_for_each(&mut send)
    }
}

fn open(path: &Path, limit: Limit) -> Result<File> {
    // Opening a named pipe waits for its writer. `File::open` would go on waiting after a signal.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = File::from(stop::during_syscall(|| rustix::fs::open(path, flags, Mode::empty()))?);
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "it is a directory");
    limit.check(metadata.len())?;
    Ok(file)
}

/// Waits for the next bytes. There are none at the end.
fn read<'a>(from: BorrowedFd<'_>, chunk: &'a mut [u8]) -> Result<&'a [u8]> {
    let len = stop::during_syscall(|| {
        loop {
            match rustix::io::read(from, &mut *chunk) {
                // Another program that shares the descriptor has made it non-blocking.
                Err(Errno::AGAIN) => poll(&mut [PollFd::new(&from, PollFlags::IN)], None)?,
                result => return result,
            };
        }
    })?;
    // Ctrl-C also ends the program that writes to the pipe. That must not look like a clean end of
    // input.
    stop::check()?;
    Ok(&chunk[..len])
}

pub fn read_all(from: impl AsFd, limit: Limit) -> Result<Vec<u8>> {
    let (mut chunk, mut all) = (vec![0; CHUNK], Vec::new());
    loop {
        match read(from.as_fd(), &mut chunk)? {
            [] => return Ok(all),
            more => limit.append(&mut all, more)?,
        }
    }
}

fn each_line(limit: Limit, mut send: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let (stdin, mut chunk) = (io::stdin(), vec![0; CHUNK]);
    // The part of a line that has come so far.
    let mut begun = Vec::new();
    let mut number = 1u64;
    let slack = BYTE_ORDER_MARK.len() + b"\r\n".len();
    let refusal = |number| format!("cannot send line {number}");
    let mut send_line = |line: &[u8], number| {
        let line =
            line.strip_prefix(BYTE_ORDER_MARK.as_bytes()).filter(|_| number == 1).unwrap_or(line);
        if line.is_empty() {
            return Ok(());
        }
        let line = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line);
        limit.check(line.len() as u64).with_context(|| refusal(number))?;
        send(line)
    };
    loop {
        let mut rest = read(stdin.as_fd(), &mut chunk).context("cannot read standard input")?;
        if rest.is_empty() {
            return send_line(&begun, number);
        }
        while !rest.is_empty() {
            let end = memchr::memchr(b'\n', rest);
            let piece;
            (piece, rest) = rest.split_at(end.map_or(rest.len(), |end| end + 1));
            limit.append_with_slack(&mut begun, piece, slack).with_context(|| refusal(number))?;
            if end.is_some() {
                send_line(&begun, number)?;
                begun.clear();
                number += 1;
            }
        }
    }
}
