//! The access log, in the combined format.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use http::StatusCode;
use nearwire_net::{Warning, context};

use crate::config::AccessLog;

/// Lines are dropped while this much waits for a reader that does not keep up.
const MAX_QUEUE: usize = 16 << 20;
/// Lines gather for this long, so that a busy server wakes the writer seldom.
const GATHER: Duration = Duration::from_millis(10);
/// How long a stop waits for the last lines to be taken.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Each text of a request is cut here.
const MAX_FIELD: usize = 8 << 10;

/// A line that lacks only the count of bytes sent.
pub struct Entry {
    text: Vec<u8>,
    /// Where in `text` that count goes.
    gap: usize,
}

impl Entry {
    /// `date` is as in a `Date` header. `texts` are the request line, referrer and user agent.
    pub fn new(peer: Option<IpAddr>, date: &str, status: StatusCode, texts: [&[u8]; 3]) -> Self {
        let mut text = peer.map_or("-".into(), |peer| peer.to_string()).into_bytes();
        let [day, month, year, time] =
            [5..7, 8..11, 12..16, 17..25].map(|range| date.get(range).unwrap_or_default());
        let _ = write!(text, " - - [{day}/{month}/{year}:{time} +0000]");
        quote(&mut text, texts[0]);
        let _ = write!(text, " {} ", status.as_str());
        let gap = text.len();
        texts[1..].iter().for_each(|field| quote(&mut text, field));
        Self { text, gap }
    }

    pub fn len(&self) -> usize {
        self.text.len()
    }

    pub fn finish(self, sent: u64, lines: &mut Vec<u8>) {
        let (before, after) = self.text.split_at(self.gap);
        for part in [before, itoa::Buffer::new().format(sent).as_bytes(), after, b"\n"] {
            lines.extend_from_slice(part);
        }
    }
}

/// Appends a quoted field. Escaping keeps a client from ending the field or the line, and from
/// sending control codes to a terminal.
fn quote(line: &mut Vec<u8>, text: &[u8]) {
    line.extend_from_slice(if text.is_empty() { b" \"-" } else { b" \"" });
    for &byte in text.iter().take(MAX_FIELD) {
        match byte {
            b'"' | b'\\' | ..b' ' | 0x7f.. => _ = write!(line, "\\x{byte:02X}"),
            _ => line.push(byte),
        }
    }
    line.push(b'"');
}

/// Writes from a thread of its own, so that no reader and no disk can hold up a response.
#[derive(Default)]
pub struct Writer {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    /// Where lines go next, and how much of `lines` is still for the old place.
    switch: Option<(Option<File>, usize)>,
    dropped: usize,
    warning: Warning,
    closing: bool,
    closed: bool,
}

/// `None` if the log is off.
pub fn open(target: &AccessLog) -> io::Result<Option<File>> {
    Ok(Some(match target {
        AccessLog::Off => return Ok(None),
        AccessLog::Stdout => std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?.into(),
        AccessLog::File(path) => OpenOptions::new()
            .append(true)
            .create(true)
            .open(path)
            .map_err(context(format!("cannot open the access log {path:?}")))?,
    }))
}

impl Writer {
    /// It writes nowhere until the first [`switch`](Self::switch).
    pub fn start() -> io::Result<Arc<Self>> {
        let writer = Arc::<Self>::default();
        let own = Arc::clone(&writer);
        std::thread::Builder::new().name("access log".into()).spawn(move || own.run())?;
        Ok(writer)
    }

    /// Has later lines go to `file`.
    pub fn switch(&self, file: Option<File>) {
        let mut queue = self.queue();
        let earlier = queue.switch.take().map_or(queue.lines.len(), |(_, earlier)| earlier);
        queue.switch = Some((file, earlier));
        self.changed.notify_all();
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn append(&self, lines: &[u8]) {
        let mut queue = self.queue();
        if queue.lines.is_empty() {
            self.changed.notify_all();
        }
        if queue.lines.len() < MAX_QUEUE {
            return queue.lines.extend_from_slice(lines);
        }
        queue.dropped += lines.iter().filter(|&&byte| byte == b'\n').count();
        let dropped = queue.dropped;
        queue
            .warning
            .print(format_args!("the access log is not being read; lines dropped: {dropped}"));
    }

    /// Waits for the queued lines to be written, and warns if any were lost.
    pub fn close(&self) {
        let mut queue = self.queue();
        queue.closing = true;
        self.changed.notify_all();
        let waited = self.changed.wait_timeout_while(queue, CLOSE_TIMEOUT, |queue| !queue.closed);
        let (queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let lost = queue.dropped + queue.lines.iter().filter(|&&byte| byte == b'\n').count();
        if lost > 0 || !queue.closed {
            Warning::default().print(format_args!(
                "the access log was not read in time, and lacks {lost} lines or more"
            ));
        }
    }

    fn run(&self) {
        let (mut file, mut warning) = (None, Warning::default());
        let mut write = |file: &mut Option<File>, lines: &[u8]| {
            if let Some(Err(error)) = file.as_mut().map(|file| file.write_all(lines)) {
                warning.print(format_args!("cannot write the access log: {error}"));
            }
        };
        loop {
            let has_work = |queue: &Queue| !queue.lines.is_empty() || queue.switch.is_some();
            let waited = self.changed.wait_while(self.queue(), |it| !has_work(it) && !it.closing);
            let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
            if !has_work(&queue) {
                queue.closed = true;
                return self.changed.notify_all();
            }
            let (lines, switch) = (std::mem::take(&mut queue.lines), queue.switch.take());
            drop(queue);
            let mut lines = &lines[..];
            if let Some((next, earlier)) = switch {
                write(&mut file, &lines[..earlier]);
                (file, lines) = (next, &lines[earlier..]);
            }
            write(&mut file, lines);
            std::thread::sleep(GATHER);
        }
    }
}
