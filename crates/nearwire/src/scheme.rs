//! The schemes, and the table of what each can do.

/// A kernel mechanism: the first part of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheme {
    /// `shm://name`: rings in shared memory.
    Shm,
    /// `pipe`: an unnamed pipe.
    Pipe,
    /// `unix:///path` or `unix://@name`: a Unix stream socket.
    Unix,
}

/// What a [`Scheme`] can do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// How the scheme is written in an address.
    pub name: &'static str,
    /// The options that its addresses take.
    pub options: &'static [&'static str],
    /// The default of `max_message`, in bytes.
    pub max_message: usize,
    /// Whether [`Receiver::open`](crate::Receiver::open) works.
    pub named: bool,
    /// Whether [`listen`](crate::listen) and [`connect`](crate::connect) work.
    pub duplex: bool,
    /// Whether descriptors can travel with a message.
    pub descriptors: bool,
    /// Whether a peer's death always differs from its close.
    pub tells_death: bool,
}

impl Scheme {
    /// Every scheme.
    pub const ALL: &[Self] = &[Self::Shm, Self::Pipe, Self::Unix];

    /// What this scheme can do.
    pub const fn capabilities(self) -> Capabilities {
        const STREAM: Capabilities = Capabilities {
            name: "pipe",
            options: &["wait", "max_message"],
            max_message: 64 << 20,
            named: false,
            duplex: false,
            descriptors: false,
            tells_death: false,
        };
        match self {
            Self::Shm => Capabilities {
                name: "shm",
                options: &["wait", "max_message", "connect_timeout", "capacity", "memory", "copy"],
                max_message: 1 << 30,
                named: true,
                duplex: true,
                descriptors: true,
                tells_death: true,
            },
            Self::Pipe => STREAM,
            Self::Unix => Capabilities {
                name: "unix",
                options: &["wait", "max_message", "connect_timeout"],
                named: true,
                duplex: true,
                ..STREAM
            },
        }
    }
}
