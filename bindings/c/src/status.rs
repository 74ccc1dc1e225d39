//! Turns failures and panics into codes, and keeps each thread's last one.

use std::cell::{OnceCell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nearwire::{Error, ErrorKind};

/// How a call ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum nw_status {
    NW_OK = 0,
    /// An argument is wrong: a null pointer, a string that is not UTF-8, or the like.
    NW_INVALID_ARGUMENT = 1,
    /// The address has an unknown scheme or option, or a bad name or value.
    NW_INVALID_ADDRESS = 2,
    /// The scheme cannot do this.
    NW_UNSUPPORTED = 3,
    /// Nobody opened the name in time, or a message has no array of that name.
    NW_NOT_FOUND = 4,
    /// The name has a live owner.
    NW_IN_USE = 5,
    /// The name belongs to another user.
    NW_PERMISSION_DENIED = 6,
    /// The other side closed cleanly.
    NW_CLOSED = 7,
    /// The other side died or aborted. A receiver gets this after the last message that was sent.
    NW_PEER_LOST = 8,
    /// The server answered with an error. nw_error_reason has its words.
    NW_REJECTED = 9,
    /// The server dropped the request without answering it.
    NW_UNANSWERED = 10,
    /// A call with a timeout of 0 found no room. Nothing was sent.
    NW_FULL = 11,
    /// The timeout passed. Nothing was sent or received.
    NW_TIMED_OUT = 12,
    /// The message is over a limit.
    NW_TOO_LARGE = 13,
    /// The message cannot be encoded or decoded as asked.
    NW_INVALID_DATA = 14,
    /// The handle belongs to the process that this one was forked from.
    NW_FORKED = 15,
    /// The peer's control data, or a queue file, makes no sense.
    NW_CORRUPT = 16,
    /// The peer has another ?schema or layout version, or a queue file another format.
    NW_INCOMPATIBLE = 17,
    /// Memory or descriptors ran out. Nothing is lost, and the call can be repeated.
    NW_EXHAUSTED = 18,
    /// Any other failure of a system call.
    NW_IO = 19,
    /// A bug in Nearwire. Close the handle.
    NW_INTERNAL = 20,
    /// The subscriber fell behind. nw_error_missed has the count, and the next receive goes on.
    NW_LAGGED = 21,
}

/// Why a call failed.
pub enum Failure {
    Library(Error),
    /// The argument, and what is wrong with it.
    Argument(&'static str, &'static str),
    Panic(String),
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

/// The library's `Writer` and `Reader` wrap one of its own errors in each `io::Error` that they
/// give. Any other would be a bug.
impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        error.downcast().map_or_else(|other| Self::Panic(other.to_string()), Self::Library)
    }
}

impl Failure {
    fn message(&self) -> String {
        match self {
            Self::Library(error) => error.to_string(),
            Self::Argument(name, fault) => format!("nearwire: the argument `{name}` {fault}"),
            Self::Panic(text) => format!("nearwire: internal error: {text}"),
        }
    }

    fn reason(&self) -> String {
        match self {
            Self::Library(error) => error.reason().unwrap_or_default().into(),
            _ => String::new(),
        }
    }

    fn status(&self) -> nw_status {
        use nw_status::*;
        match self {
            Self::Argument(..) => NW_INVALID_ARGUMENT,
            Self::Panic(_) => NW_INTERNAL,
            Self::Library(error) => match error.kind() {
                ErrorKind::InvalidAddress => NW_INVALID_ADDRESS,
                ErrorKind::Unsupported => NW_UNSUPPORTED,
                ErrorKind::NotFound => NW_NOT_FOUND,
                ErrorKind::InUse => NW_IN_USE,
                ErrorKind::PermissionDenied => NW_PERMISSION_DENIED,
                ErrorKind::Closed => NW_CLOSED,
                ErrorKind::PeerLost => NW_PEER_LOST,
                ErrorKind::Lagged => NW_LAGGED,
                ErrorKind::Rejected => NW_REJECTED,
                ErrorKind::Unanswered => NW_UNANSWERED,
                ErrorKind::Full => NW_FULL,
                ErrorKind::TimedOut => NW_TIMED_OUT,
                ErrorKind::TooLarge => NW_TOO_LARGE,
                ErrorKind::InvalidData => NW_INVALID_DATA,
                ErrorKind::Forked => NW_FORKED,
                ErrorKind::Corrupt => NW_CORRUPT,
                ErrorKind::Incompatible => NW_INCOMPATIBLE,
                ErrorKind::Exhausted => NW_EXHAUSTED,
                _ => NW_IO,
            },
        }
    }
}

/// A thread's last failure. Its texts are made only when C asks for them, so that a loop that polls
/// and times out formats nothing.
struct LastFailure {
    failure: Failure,
    message: OnceCell<CString>,
    reason: OnceCell<CString>,
}

thread_local! {
    static LAST: RefCell<Option<LastFailure>> = const { RefCell::new(None) };
}

/// Runs the body of a call, and records its failure. A panic must not unwind into C, so it becomes
/// a failure too.
#[inline(always)]
pub fn guard(body: impl FnOnce() -> Outcome) -> nw_status {
    let run = || match body() {
        Ok(()) => nw_status::NW_OK,
        Err(failure) => record(failure),
    };
    match catch_unwind(AssertUnwindSafe(run)) {
        Ok(status) => status,
        Err(panic) => record_panic(panic),
    }
}

#[cold]
fn record_panic(panic: Box<dyn std::any::Any + Send>) -> nw_status {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let literal = panic.downcast_ref::<&str>().copied();
    let text = formatted.or(literal).unwrap_or("a panic");
    record(Failure::Panic(text.into()))
}

#[cold]
fn record(failure: Failure) -> nw_status {
    let status = failure.status();
    let new = LastFailure { failure, message: OnceCell::new(), reason: OnceCell::new() };
    // This fails in a thread whose thread-locals are being destroyed. It gets only the status.
    let _ = LAST.try_with(|last| last.replace(Some(new)));
    status
}

/// Drops a handle. It records no failure, so C can clean up first and read the error afterwards.
#[inline(always)]
pub fn free<T>(handle: Option<T>) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(handle)));
}

/// Closes a handle, unless it is null.
pub fn close<T>(
    handle: Option<Box<T>>,
    close: impl FnOnce(T) -> nearwire::Result<()>,
) -> nw_status {
    guard(|| match handle {
        Some(handle) => Ok(close(*handle)?),
        None => Ok(()),
    })
}

/// Aborts a handle, unless it is null. Like `free`, it records no failure.
pub fn abort<T>(handle: Option<Box<T>>, abort: impl FnOnce(T)) {
    let _ = catch_unwind(AssertUnwindSafe(|| handle.map(|handle| abort(*handle))));
}

/// `None` if this thread has had no failure.
fn with_last<T>(read: impl FnOnce(&LastFailure) -> T) -> Option<T> {
    LAST.try_with(|last| last.borrow().as_ref().map(read)).ok().flatten()
}

/// Makes a text once, and keeps it in `cache`. A peer's words may hold a NUL, which would end a C
/// string early, so that is escaped.
fn cached_text(cache: &OnceCell<CString>, make: impl FnOnce() -> String) -> *const c_char {
    let escaped = || CString::new(make().replace('\0', "\\0")).unwrap_or_default();
    cache.get_or_init(escaped).as_ptr()
}

/// Why this thread's last failed call failed: the address, the call, the cause and the way out.
/// It is never null, and lasts until the thread's next failure.
#[unsafe(no_mangle)]
extern "C" fn nw_error_message() -> *const c_char {
    let message = with_last(|last| cached_text(&last.message, || last.failure.message()));
    message.unwrap_or(c"".as_ptr())
}

/// After NW_REJECTED, the server's own words, and otherwise "". It lasts as nw_error_message does.
#[unsafe(no_mangle)]
extern "C" fn nw_error_reason() -> *const c_char {
    let reason = with_last(|last| cached_text(&last.reason, || last.failure.reason()));
    reason.unwrap_or(c"".as_ptr())
}

/// After NW_LAGGED, how many messages were lost, and otherwise 0.
#[unsafe(no_mangle)]
extern "C" fn nw_error_missed() -> u64 {
    let missed = with_last(|last| match &last.failure {
        Failure::Library(error) => error.missed(),
        _ => None,
    });
    missed.flatten().unwrap_or(0)
}

/// The errno of this thread's last failure: that of the system call, or else the nearest.
#[unsafe(no_mangle)]
extern "C" fn nw_error_errno() -> c_int {
    let errno = with_last(|last| match &last.failure {
        Failure::Library(error) => nearwire::embed::errno(error),
        Failure::Argument(..) => libc::EINVAL,
        Failure::Panic(_) => libc::ENOTRECOVERABLE,
    });
    errno.unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_text() {
        assert_eq!(guard(|| panic!("number {}", 7 + nw_error_errno())), nw_status::NW_INTERNAL);
        // SAFETY: the message is a string until the next failure.
        let message = unsafe { std::ffi::CStr::from_ptr(nw_error_message()) };
        assert_eq!(message, c"nearwire: internal error: number 7");
    }
}
