//! The one error type: what went wrong, where, and what to do about it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use nearwire_sys::fork::Origin;
use nearwire_wire::units::format_count;
use rustix::io::Errno;

/// The result of a Nearwire call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The address has an unknown scheme or option, or a bad name or value.
    InvalidAddress,
    /// The scheme cannot do this, or this kernel or sandbox cannot.
    Unsupported,
    /// Nobody opened the name in time.
    NotFound,
    /// The name has a live owner.
    InUse,
    /// The name belongs to another user.
    PermissionDenied,
    /// The other side closed cleanly.
    Closed,
    /// The other side died. A receiver gets this after the last message that was sent.
    PeerLost,
    /// The subscriber fell behind and lost messages. [`Error::missed`] has their number, and the
    /// next receive goes on.
    Lagged,
    /// The server answered the call with an error. [`Error::reason`] has its words.
    Rejected,
    /// The server dropped the request without answering it.
    Unanswered,
    /// A `try_` call found no room. Nothing was sent.
    Full,
    /// The timeout passed. Nothing was sent or received.
    TimedOut,
    /// The message is over a limit.
    TooLarge,
    /// The message cannot be encoded or decoded as asked.
    InvalidData,
    /// The handle belongs to the process that this one was forked from.
    Forked,
    /// The peer's control data, or a queue file, makes no sense.
    Corrupt,
    /// The peer uses another version of the shared-memory layout, or a queue file another format.
    Incompatible,
    /// Memory or descriptors ran out. Nothing is lost, and the call can be repeated.
    Exhausted,
    /// Any other failure of a system call.
    Io,
}

impl ErrorKind {
    /// The cause and the way out, for errors that bring none of their own.
    fn default_text(self) -> (&'static str, &'static str) {
        match self {
            Self::InvalidAddress => ("the address is not valid", ""),
            Self::Unsupported => ("this scheme cannot do that", "use shm://"),
            Self::NotFound => (
                "nobody has opened this name",
                "start the other side, or wait longer with ?connect_timeout=30s",
            ),
            Self::InUse => ("this name has a live owner", "stop the owner, or choose another name"),
            Self::PermissionDenied => {
                ("permission denied", "run as the owner, or change the directory's permissions")
            }
            Self::Closed => ("the other side has closed", "open a new channel to go on"),
            Self::PeerLost => ("the other side died", "restart it, then open a new channel"),
            Self::Lagged => (
                "the subscriber fell behind",
                "receive again to go on; ?overflow=block loses nothing, and ?depth=N keeps the newest N without this error",
            ),
            Self::Rejected => ("the server answered with an error", ""),
            Self::Unanswered => ("the server dropped the request without a reply", ""),
            Self::Full => ("the channel is full", "try again later, or use a blocking send"),
            Self::TimedOut => ("timed out", "try again, or allow more time"),
            Self::TooLarge => ("the message is too large", "split it, or raise ?max_message"),
            Self::InvalidData => ("the message is not valid", ""),
            Self::Forked => (
                "this end belongs to the process that this one was forked from",
                "open the address again here, or pass the end with into_token before forking",
            ),
            Self::Corrupt => (
                "the peer's control data is corrupt",
                "look for a stray write in either process, then open a new channel",
            ),
            Self::Incompatible => (
                "the peer uses another layout version",
                "build both programs with the same release of Nearwire",
            ),
            Self::Exhausted => (
                "out of memory",
                "free some memory or raise the limit (ulimit -v, or the size of /dev/shm), then retry",
            ),
            Self::Io => ("a system call failed", ""),
        }
    }
}

/// A failed call. Its text names the address, the call, the cause and the way out.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    /// The address and the public call.
    place: Option<(Arc<str>, &'static str)>,
    // Absent for routine outcomes such as `Full`, so that polling allocates nothing.
    detail: Option<Box<Detail>>,
}

#[derive(Clone, Default)]
struct Detail {
    cause: Option<Cow<'static, str>>,
    remedy: Option<Cow<'static, str>>,
    errno: Option<i32>,
    reason: Option<String>,
    missed: Option<u64>,
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The `errno` of the system call that failed, if one did.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.detail.as_ref()?.errno
    }

    /// For [`ErrorKind::Rejected`], the server's own words.
    pub fn reason(&self) -> Option<&str> {
        self.detail.as_ref()?.reason.as_deref()
    }

    /// For [`ErrorKind::Lagged`], how many messages were lost.
    pub fn missed(&self) -> Option<u64> {
        self.detail.as_ref()?.missed
    }

    /// What went wrong, without the place and the way out.
    pub(crate) fn cause(&self) -> &str {
        let own = self.detail.as_ref().and_then(|detail| detail.cause.as_deref());
        own.unwrap_or(self.kind.default_text().0)
    }

    /// An error with its kind's default text. It allocates nothing.
    pub(crate) fn of(kind: ErrorKind) -> Self {
        Self { kind, place: None, detail: None }
    }

    fn with_detail(kind: ErrorKind, detail: Detail) -> Self {
        Self { kind, place: None, detail: Some(Box::new(detail)) }
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, cause: impl Into<Cow<'static, str>>) -> Self {
        Self::with_detail(kind, Detail { cause: Some(cause.into()), ..Detail::default() })
    }

    pub(crate) fn lagged(missed: u64) -> Self {
        let noun = if missed == 1 { "message" } else { "messages" };
        let cause =
            format!("the subscriber fell behind, and missed {} {noun}", format_count(missed));
        let detail =
            Detail { cause: Some(cause.into()), missed: Some(missed), ..Detail::default() };
        Self::with_detail(ErrorKind::Lagged, detail)
    }

    pub(crate) fn rejected(reason: String) -> Self {
        Self::with_detail(ErrorKind::Rejected, Detail { reason: Some(reason), ..Detail::default() })
    }

    pub(crate) fn invalid_data(cause: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidData, cause)
    }

    /// `other` is what the error calls the one that has the schema `theirs`.
    pub(crate) fn other_schema(ours: &str, other: &str, theirs: &str) -> Self {
        let cause = format!("this end has the schema {ours:?}, and {other} has {theirs:?}");
        Self::new(ErrorKind::Incompatible, cause).remedy("give both the same ?schema")
    }

    pub(crate) fn invalid_address(cause: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidAddress, cause)
    }

    #[cold]
    pub(crate) fn corrupt(what: &str) -> Self {
        Self::new(ErrorKind::Corrupt, format!("the peer's {what} is corrupt"))
    }

    /// For a lack of resources that has cost a new connection. It must not be `Exhausted`, which
    /// promises that nothing is lost.
    pub(crate) fn dropped_peer(self) -> Self {
        Self { kind: ErrorKind::Io, ..self }
            .remedy("a new peer had to be dropped; raise fs.epoll.max_user_watches")
    }

    /// What a receiver gets after the last message of a sender that aborted.
    pub(crate) fn aborted() -> Self {
        Self::new(ErrorKind::PeerLost, "a sender failed before it had finished")
            .remedy("look at that sender's own error, and restart it to go on")
    }

    /// For a name that got no owner within `waited`.
    pub(crate) fn not_found(waited: Duration) -> Self {
        if waited.is_zero() {
            return Self::new(ErrorKind::NotFound, "nobody has opened this name");
        }
        Self::new(ErrorKind::NotFound, format!("nobody opened this name within {waited:?}"))
    }

    pub(crate) fn died(peer: &str) -> Self {
        Self::new(ErrorKind::PeerLost, format!("{peer} died or aborted"))
            .remedy("all that it sent has been received; restart it to go on")
    }

    pub(crate) fn receiver_gone() -> Self {
        Self::new(ErrorKind::Closed, "the receiver has closed or died")
    }

    pub(crate) fn left_unread() -> Self {
        Self::new(ErrorKind::Closed, "the receiver went before it took every message")
    }

    /// For a receiver that closes, where the sender cannot be told.
    pub(crate) fn untaken() -> Self {
        Self::new(ErrorKind::Closed, "messages had been sent that were never taken, and are lost")
            .remedy("receive until Closed; with several senders in a row, add ?senders=N")
    }

    pub(crate) fn queue_removed() -> Self {
        Self::new(ErrorKind::Closed, "the queue was removed, with any messages in it")
            .remedy("open it again; ?keep on its receiver leaves it in place")
    }

    pub(crate) fn cut_short() -> Self {
        Self::new(ErrorKind::PeerLost, "a sender went in the middle of a message")
    }

    pub(crate) fn lost_fds() -> Self {
        Self::new(
            ErrorKind::Io,
            "descriptors were lost at the descriptor limit; their message follows",
        )
        .remedy("raise the limit (ulimit -n), or use shm://, which keeps them")
    }

    /// Whether the call only ran out of time.
    pub(crate) fn is_wait(&self) -> bool {
        matches!(self.kind, ErrorKind::Full | ErrorKind::TimedOut)
    }

    #[cold]
    pub(crate) fn os(doing: impl fmt::Display, errno: Errno) -> Self {
        let (kind, remedy) = match errno {
            Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS => (
                ErrorKind::Exhausted,
                Some("close some descriptors or raise the limit (ulimit -n), then retry"),
            ),
            Errno::FBIG => {
                (ErrorKind::Exhausted, Some("raise the file size limit (ulimit -f), then retry"))
            }
            Errno::NOMEM | Errno::NOSPC | Errno::NOBUFS | Errno::DQUOT => {
                (ErrorKind::Exhausted, None)
            }
            Errno::ACCESS | Errno::PERM | Errno::ROFS => (ErrorKind::PermissionDenied, None),
            Errno::NOSYS => (
                ErrorKind::Unsupported,
                Some(
                    "this kernel or sandbox lacks the call; nearwire doctor shows what works here",
                ),
            ),
            Errno::ADDRINUSE => (ErrorKind::InUse, None),
            _ => (ErrorKind::Io, None),
        };
        let detail = Detail {
            cause: Some(format!("cannot {doing}: {errno}").into()),
            remedy: remedy.map(Cow::from),
            errno: Some(errno.raw_os_error()),
            ..Detail::default()
        };
        Self::with_detail(kind, detail)
    }

    /// Replaces the default way out. An empty one is left out of the text.
    pub(crate) fn remedy(mut self, remedy: impl Into<Cow<'static, str>>) -> Self {
        self.detail.get_or_insert_default().remedy = Some(remedy.into());
        self
    }

    /// Names the public call that failed, and its address, which must hold no credentials.
    #[cold]
    pub(crate) fn at(mut self, address: &Arc<str>, call: &'static str) -> Self {
        self.place = Some((Arc::clone(address), call));
        self
    }
}

impl From<nearwire_sys::error::Error> for Error {
    fn from(error: nearwire_sys::error::Error) -> Self {
        Self::os(error.doing, error.errno)
    }
}

/// Fails with `Forked` in a child of the process that `origin` stands for.
#[inline]
pub(crate) fn check_not_forked(origin: Origin) -> Result<()> {
    if origin.is_here() { Ok(()) } else { Err(Error::of(ErrorKind::Forked)) }
}

/// Turns the outcome of a receive that does not wait into what a `try_` call gives.
#[inline]
pub(crate) fn unless_timed_out<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind == ErrorKind::TimedOut => Ok(None),
        result => result.map(Some),
    }
}

/// Says what a failed system call was for.
pub(crate) trait Doing<T> {
    fn doing(self, doing: impl fmt::Display) -> Result<T>;
}

impl<T> Doing<T> for Result<T, Errno> {
    #[inline]
    fn doing(self, doing: impl fmt::Display) -> Result<T> {
        self.map_err(|errno| Error::os(doing, errno))
    }
}

impl<T> Doing<T> for io::Result<T> {
    fn doing(self, doing: impl fmt::Display) -> Result<T> {
        self.map_err(|error| match Errno::from_io_error(&error) {
            Some(errno) => Error::os(doing, errno),
            None => Error::new(ErrorKind::Io, format!("cannot {doing}: {error}")),
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((address, call)) = &self.place {
            write!(f, "{}: {call}: ", Escaped(address))?;
        }
        f.write_str(self.cause())?;
        if let Some(reason) = self.reason() {
            write!(f, ": {}", Escaped(reason))?;
        }
        let own_remedy = self.detail.as_ref().and_then(|detail| detail.remedy.as_deref());
        match own_remedy.unwrap_or(self.kind.default_text().1) {
            "" => Ok(()),
            remedy => write!(f, "\n  {remedy}"),
        }
    }
}

/// A user's or a peer's text, with its control characters escaped so that a terminal ignores them.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}

// `unwrap` and a `main` that returns a `Result` print this form, so it holds the whole text.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::InvalidAddress | ErrorKind::TooLarge => io::ErrorKind::InvalidInput,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::InUse => io::ErrorKind::AddrInUse,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::Closed => io::ErrorKind::BrokenPipe,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::Full => io::ErrorKind::WouldBlock,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::InvalidData | ErrorKind::Corrupt | ErrorKind::Incompatible => {
                io::ErrorKind::InvalidData
            }
            ErrorKind::Lagged
            | ErrorKind::Rejected
            | ErrorKind::Unanswered
            | ErrorKind::Forked
            | ErrorKind::Exhausted
            | ErrorKind::Io => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
