//! How a proactor is set up.

use std::time::Duration;
use std::{fmt, io};

/// Which of the kernel's interfaces to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backend {
    /// io_uring if it works, else epoll.
    #[default]
    Auto,
    /// io_uring, or an error.
    Uring,
    /// epoll. Operations on files then hold up the thread while the disk works.
    Epoll,
}

impl std::str::FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "uring" | "io_uring" => Ok(Self::Uring),
            "epoll" => Ok(Self::Epoll),
            _ => Err(format!("{text:?} is not auto, uring or epoll")),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Uring => "io_uring",
            Self::Epoll => "epoll",
        })
    }
}

/// The settings for [`Proactor::with`](crate::Proactor::with).
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) backend: Backend,
    pub(crate) entries: u32,
    pub(crate) buffer_count: usize,
    pub(crate) buffer_size: usize,
    pub(crate) spin: Duration,
    pub(crate) basic: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            entries: 256,
            buffer_count: 256,
            buffer_size: 16 << 10,
            spin: Duration::from_micros(200),
            basic: false,
        }
    }
}

impl Options {
    /// By default [`Backend::Auto`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// The size of io_uring's submission queue: 1 to 32,768, and by default 256. Any number of
    /// operations can be under way whatever it is.
    pub fn entries(self, entries: u32) -> Self {
        Self { entries, ..self }
    }

    /// How many buffers there are for receives, up to 32,768, and their size, up to 1 GiB. By
    /// default 256 of 16 KiB.
    pub fn buffers(self, count: usize, size: usize) -> Self {
        Self { buffer_count: count, buffer_size: size, ..self }
    }

    /// How long to poll before sleeping, while completions have lately come within that time: up
    /// to a second, and by default 200 µs. It spends CPU time to save a wake-up's delay.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// Whether to use only what io_uring had in Linux 5.11, as happens on such a kernel.
    pub fn basic(self, basic: bool) -> Self {
        Self { basic, ..self }
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        let fault = match (self.buffer_count, self.buffer_size) {
            _ if !(1..=32_768).contains(&self.entries) => "entries go from 1 to 32,768",
            _ if self.spin > Duration::from_secs(1) => "a spin lasts a second at most",
            (1..=32_768, 1..=0x4000_0000) => return Ok(()),
            _ => "there can be 1 to 32,768 buffers, of 1 byte to 1 GiB",
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, fault))
    }
}
