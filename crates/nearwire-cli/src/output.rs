//! Standard output, for messages that must not get lost on their way to its reader.

use std::collections::VecDeque;
use std::io::{self, Stdout};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::pipe::{PIPE_BUF, fcntl_getpipe_size, fcntl_setpipe_size};

use crate::error::OUTPUT;
use crate::stop;

const BUFFER: usize = 64 << 10;
/// How long a command that is ending waits for a reader that takes nothing.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// How often to check a pipe of several pages, for which no event says that it is empty.
const SHORT_POLL: Duration = Duration::from_millis(1);
/// How often to check a pipe of one page, to see whether a slow reader makes progress.
const LONG_POLL: Duration = Duration::from_millis(100);

/// How many messages [`Output::print_paced`] writes singly, and how long it waits for them in all.
const PACED_MESSAGES: usize = 1024;
const PACED_TIME: Duration = Duration::from_millis(250);

/// The error of writing for a reader that has gone.
fn reader_gone() -> anyhow::Error {
    io::Error::from(io::ErrorKind::BrokenPipe).into()
}

pub fn is_reader_gone(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub struct Output {
    stdout: Stdout,
    buffer: Vec<u8>,
    /// What follows each message.
    separator: &'static [u8],
    is_pipe: bool,
    /// The size to give back to a pipe that was shrunk.
    former_size: Option<usize>,
    /// Whether bytes were written that the pipe may still hold.
    may_be_unread: bool,
    pacing: Pacing,
}

/// The first messages for a pipe, which are written singly.
struct Pacing {
    /// The lengths of those at the start of the buffer.
    lengths: VecDeque<usize>,
    /// What is left of [`PACED_MESSAGES`] and [`PACED_TIME`].
    messages: usize,
    time: Duration,
}

/// Tells when a reader has taken nothing for [`STALL_TIMEOUT`]. It has the last count of unread
/// bytes, and since when that has stood.
#[derive(Default)]
struct StallTimer(Option<(u64, Instant)>);

impl StallTimer {
    fn is_over(&mut self, unread: u64) -> bool {
        self.0.take_if(|(before, _)| *before != unread);
        let (_, since) = self.0.get_or_insert_with(|| (unread, Instant::now()));
        since.elapsed() >= STALL_TIMEOUT || stop::is_urgent()
    }
}

impl Output {
    pub fn new(is_raw: bool) -> Self {
        let stdout = io::stdout();
        let kind = rustix::fs::fstat(&stdout).map(|status| FileType::from_raw_mode(status.st_mode));
        let is_pipe = kind == Ok(FileType::Fifo);
        Self {
            stdout,
            buffer: Vec::with_capacity(BUFFER),
            separator: if is_raw { b"" } else { b"\n" },
            is_pipe,
            former_size: None,
            may_be_unread: false,
            pacing: Pacing {
                lengths: VecDeque::new(),
                messages: if is_pipe { PACED_MESSAGES } else { 0 },
                time: PACED_TIME,
            },
        }
    }

    pub fn has_reader(&self) -> bool {
        !self.poll(PollFlags::empty(), Duration::ZERO).intersects(PollFlags::ERR | PollFlags::HUP)
    }

    /// Prints a message, by the next [`flush`](Self::flush) at the latest.
    #[inline]
    pub fn print(&mut self, message: &[u8]) -> Result<()> {
        if self.buffer.len() + message.len() >= BUFFER {
            self.flush()?;
        }
        if message.len() >= BUFFER {
            self.write(message)?;
        } else {
            self.buffer.extend_from_slice(message);
        }
        self.buffer.extend_from_slice(self.separator);
        Ok(())
    }

    /// After a failure, what was not written is dropped.
    pub fn flush(&mut self) -> Result<()> {
        while self.advance()? {}
        Ok(())
    }

    /// Like [`flush`](Self::flush), but waits only for a moment for the reader to take an
    /// [offered](Self::offer) message. True if there is more to write.
    pub fn advance(&mut self) -> Result<bool> {
        let advanced = match self.pacing.lengths.front() {
            Some(&len) => self.pace(len),
            None => self.write_buffer(self.buffer.len()),
        };
        if advanced.is_err() {
            self.buffer.clear();
            self.pacing.lengths.clear();
        }
        advanced.map(|()| !self.buffer.is_empty())
    }

    /// Prints a message, and on a pipe waits until the reader has read all of it.
    ///
    /// A reader such as `head -1` reads whatever the pipe holds and drops what it does not want, so
    /// only a pipe that never holds two messages keeps the later ones safe.
    pub fn print_and_wait(&mut self, message: &[u8]) -> Result<()> {
        if self.former_size.is_none() {
            self.shrink_pipe();
        }
        self.print(message)?;
        self.flush()?;
        let mut stall = StallTimer::default();
        if !self.wait_until_read(|unread| stop::is_requested() && stall.is_over(unread))? {
            bail!("the reader of standard output did not take the last message");
        }
        Ok(())
    }

    /// Prints a message without waiting for the reader. The first ones go into a pipe one at a
    /// time. A reader that leaves early, as `head` does, mostly leaves among those. The next
    /// message then stays unread in the pipe, which shows the loss.
    #[inline]
    pub fn print_paced(&mut self, message: &[u8]) -> Result<()> {
        // A message this long would block on a pipe of one page, so stop pacing.
        if message.len() >= PIPE_BUF {
            self.pacing.messages = 0;
        }
        self.print(message)?;
        if self.pacing.messages > 0 {
            self.pacing.messages -= 1;
            self.pacing.lengths.push_back(message.len() + self.separator.len());
        }
        Ok(())
    }

    /// Writes the next message, of `len` bytes, if the reader has taken the one before by now.
    fn pace(&mut self, len: usize) -> Result<()> {
        let start = Instant::now();
        if self.poll_unread(SHORT_POLL)? == 0 {
            self.pacing.lengths.pop_front();
            self.write_buffer(len)?;
        }
        self.pacing.time = self.pacing.time.saturating_sub(start.elapsed());
        if self.pacing.time.is_zero() {
            self.pacing.messages = 0;
            self.pacing.lengths.clear();
        }
        Ok(())
    }

    /// Flushes, and fails if the reader goes without reading all. A reader that only pauses is
    /// left to read the rest later, since it may be waiting for this process to end.
    pub fn finish(&mut self) -> Result<()> {
        self.flush()?;
        let mut stall = StallTimer::default();
        self.wait_until_read(|unread| stall.is_over(unread))?;
        self.may_be_unread = false;
        Ok(())
    }

    /// Waits until the pipe is empty. False if `gives_up`, which is told how many bytes are unread,
    /// ends the wait first.
    fn wait_until_read(&mut self, mut gives_up: impl FnMut(u64) -> bool) -> Result<bool> {
        loop {
            match self.poll_unread(LONG_POLL)? {
                0 => return Ok(true),
                unread if gives_up(unread) => return Ok(false),
                _ => {}
            }
        }
    }

    /// Waits up to `timeout` for the pipe to empty, and says how many bytes it still holds.
    fn poll_unread(&mut self, timeout: Duration) -> Result<u64> {
        if !self.may_be_unread {
            return Ok(0);
        }
        // A pipe of one page is writable only when it is empty, so this wakes at just that moment.
        let events = self.poll(PollFlags::OUT, timeout);
        let unread = self.unread();
        if unread == 0 {
            self.may_be_unread = false;
        } else if events.contains(PollFlags::ERR) {
            return Err(reader_gone());
        } else if events.contains(PollFlags::OUT) {
            self.shrink_pipe();
            std::thread::sleep(SHORT_POLL);
        }
        Ok(unread)
    }

    /// Makes a pipe one page long. The kernel refuses while it holds more.
    fn shrink_pipe(&mut self) {
        if self.is_pipe {
            self.former_size = self.former_size.or(fcntl_getpipe_size(&self.stdout).ok());
            let _ = fcntl_setpipe_size(&self.stdout, 1);
        }
    }

    fn restore_pipe(&mut self) {
        if let Some(size) = self.former_size.take() {
            let _ = fcntl_setpipe_size(&self.stdout, size);
        }
    }

    fn write_buffer(&mut self, len: usize) -> Result<()> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let written = self.write(&buffer[..len]);
        buffer.drain(..len);
        self.buffer = buffer;
        written
    }

    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        // The small pipe only serves pacing, and would slow down the rest.
        if self.pacing.messages == 0 && self.pacing.lengths.is_empty() {
            self.restore_pipe();
        }
        let mut stall = StallTimer::default();
        while !bytes.is_empty() {
            match rustix::io::write(&self.stdout, bytes) {
                Ok(len) => {
                    bytes = &bytes[len..];
                    self.may_be_unread = self.is_pipe;
                    stall = StallTimer::default();
                    continue;
                }
                Err(Errno::INTR) => {}
                // Another program that shares the descriptor has made it non-blocking.
                Err(Errno::AGAIN) => drop(self.poll(PollFlags::OUT, LONG_POLL)),
                Err(errno) => return Err(io::Error::from(errno)).context(OUTPUT),
            }
            if stop::is_requested() && stall.is_over(self.unread()) {
                bail!("{OUTPUT}: its reader takes nothing");
            }
        }
        Ok(())
    }

    /// The bytes in the pipe, which stay there when its reader has gone.
    fn unread(&self) -> u64 {
        if self.is_pipe { rustix::io::ioctl_fionread(&self.stdout).unwrap_or(0) } else { 0 }
    }

    /// A signal ends the wait with no events.
    fn poll(&self, wanted: PollFlags, timeout: Duration) -> PollFlags {
        let mut fds = [PollFd::new(&self.stdout, wanted)];
        let _ = poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
        fds[0].revents()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.restore_pipe();
    }
}
