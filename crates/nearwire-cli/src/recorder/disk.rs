//! The queue of batches, and the thread that writes them to the file.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use mcap::Compression;

use crate::recording::batch::Batch;
use crate::recording::format::Channel;
use crate::recording::writer::Writer;
use crate::stop;

/// The memory of the batches that may wait for the disk. Then messages wait in their subscribers.
const MOST_QUEUED: usize = 256 << 20;
/// The memory of the empty batches that are kept, so that their pages need not be mapped again.
const MOST_SPARE: usize = 32 << 20;
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Target {
    pub path: PathBuf,
    pub overwrites: bool,
    pub compression: Option<Compression>,
}

impl Target {
    /// Fails early where the file exists. It is `create` that makes sure.
    pub fn check(&self) -> Result<()> {
        let is_free = self.overwrites || self.path.symlink_metadata().is_err();
        if is_free { Ok(()) } else { Err(self.exists()) }
    }

    fn exists(&self) -> anyhow::Error {
        anyhow!("{} exists\n  choose another name, or add --force", self.path.display())
    }

    fn create(&self) -> Result<File> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).create_new(!self.overwrites);
        match options.open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(self.exists()),
            file => file.with_context(|| format!("cannot create {}", self.path.display())),
        }
    }

    /// A file without a name. The temporary directory is the second choice, since it is often memory.
    fn scratch(&self) -> Result<File> {
        let beside = std::path::absolute(&self.path)
            .ok()
            .and_then(|path| tempfile::tempfile_in(path.parent().unwrap_or(Path::new("/"))).ok());
        beside.map_or_else(tempfile::tempfile, Ok).context("cannot create a temporary file")
    }
}

struct Job {
    new_channels: Vec<(u16, Channel)>,
    batch: Batch,
}

pub struct Disk {
    /// `None` asks for the file to be finished.
    jobs: Sender<Option<Job>>,
    written: Receiver<Batch>,
    thread: Option<JoinHandle<Result<()>>>,
    queued: usize,
    spares: Vec<Batch>,
}

impl Disk {
    /// The thread also creates the file, since emptying a large old one can take seconds.
    pub fn start(target: Target) -> Result<Self> {
        let ((jobs, inbox), (outbox, written)) = (mpsc::channel(), mpsc::channel());
        // With SIGXFSZ blocked, a write past the limit on a file's size fails like any other.
        let thread = nearwire_sys::signals::blocked(|| {
            std::thread::Builder::new().spawn(move || write_file(&target, &inbox, &outbox))
        });
        Ok(Self { jobs, written, thread: Some(thread?), queued: 0, spares: Vec::new() })
    }

    /// Queues a batch, and leaves an empty one in its place. It waits while the queue is full.
    pub fn write(&mut self, new_channels: Vec<(u16, Channel)>, batch: &mut Batch) -> Result<()> {
        self.check()?;
        let batch = std::mem::replace(batch, self.spares.pop().unwrap_or_default());
        self.queued += batch.memory();
        // If the thread has failed, the next look at it says why.
        let _ = self.jobs.send(Some(Job { new_channels, batch }));
        while self.queued > MOST_QUEUED && self.thread.is_some() {
            self.collect(SIGNAL_CHECK)?;
        }
        Ok(())
    }

    /// Fails, once, if the file cannot be written.
    pub fn check(&mut self) -> Result<()> {
        while self.collect(Duration::ZERO)? {}
        Ok(())
    }

    pub fn has_failed(&self) -> bool {
        self.thread.is_none()
    }

    /// Waits until the whole file is on the disk.
    pub fn finish(&mut self, mut on_wait: impl FnMut(usize)) -> Result<()> {
        let _ = self.jobs.send(None);
        while self.thread.is_some() {
            self.collect(SIGNAL_CHECK)?;
            on_wait(self.queued);
        }
        Ok(())
    }

    /// Takes back a batch that has been written. False if none came in time.
    fn collect(&mut self, timeout: Duration) -> Result<bool> {
        if stop::is_urgent() && self.thread.take().is_some() {
            return Err(anyhow::Error::new(stop::Stopped));
        }
        match self.written.recv_timeout(timeout) {
            Ok(mut batch) => {
                self.queued -= batch.memory();
                if self.spares.iter().chain([&batch]).map(Batch::memory).sum::<usize>() < MOST_SPARE
                {
                    batch.clear();
                    self.spares.push(batch);
                }
                Ok(true)
            }
            Err(RecvTimeoutError::Timeout) => Ok(false),
            Err(RecvTimeoutError::Disconnected) => match self.thread.take().map(JoinHandle::join) {
                Some(Err(panic)) => std::panic::resume_unwind(panic),
                Some(Ok(ended)) => ended.map(|()| false),
                None => Ok(false),
            },
        }
    }
}

fn write_file(
    target: &Target,
    jobs: &Receiver<Option<Job>>,
    written: &Sender<Batch>,
) -> Result<()> {
    let (scratch, file) = (target.scratch()?, target.create()?);
    let write_all = || {
        let mut writer = Writer::new(file, scratch, target.compression)?;
        while let Some(Job { new_channels, batch }) = jobs.recv()? {
            for (id, channel) in &new_channels {
                writer.add_channel(*id, channel)?;
            }
            writer.write(&batch)?;
            let _ = written.send(batch);
        }
        let file = writer.finish()?;
        // Some file systems report a lack of space only here.
        if file.metadata()?.is_file() {
            file.sync_data()?;
        }
        anyhow::Ok(())
    };
    write_all().map_err(|error| {
        let path = target.path.display();
        anyhow!("cannot write {path}: {error:#}\n  what was written before can be replayed")
    })
}
