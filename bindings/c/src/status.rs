//! Turns failures and panics into codes, and keeps each thread's last one.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nearwire::{Error, ErrorKind};

/// How a call ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum nw_status {
    NW_OK = 0,
    /// A pointer is null, or a string is not UTF-8.
    NW_INVALID_ARGUMENT = 1,
    /// The address has an unknown scheme or option, or a bad name or value.
    NW_INVALID_ADDRESS = 2,
    /// The scheme cannot do this.
    NW_UNSUPPORTED = 3,
    /// Nobody opened the name in time.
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
    /// The peer has another layout version, or a queue file another format.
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

/// The streams' errors all wrap the library's.
impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        error.downcast().map_or_else(|other| Self::Panic(other.to_string()), Self::Library)
    }
}

impl Failure {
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

/// A failure, and its texts once they have been asked for. So polling formats nothing.
struct Last(Failure, [Option<CString>; 2]);

thread_local! {
    static LAST: RefCell<Option<Last>> = const { RefCell::new(None) };
}

/// Runs the body of a call.
#[inline(always)]
pub fn guard(body: impl FnOnce() -> Outcome) -> nw_status {
    match catch_unwind(AssertUnwindSafe(|| body().map_or_else(keep, |()| nw_status::NW_OK))) {
        Ok(status) => status,
        Err(panic) => keep_panic(panic),
    }
}

#[cold]
fn keep_panic(panic: Box<dyn std::any::Any + Send>) -> nw_status {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    keep(Failure::Panic(text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").into()))
}

#[cold]
fn keep(failure: Failure) -> nw_status {
    let status = failure.status();
    // A thread that is ending has no place for it.
    let _ = LAST.try_with(|last| last.replace(Some(Last(failure, [None, None]))));
    status
}

/// Drops a handle. The thread's last failure stays.
#[inline(always)]
pub fn free<T>(handle: Option<T>) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(handle)));
}

/// Closes a handle, unless it is null.
pub fn close<T>(
    handle: Option<Box<T>>,
    close: impl FnOnce(T) -> nearwire::Result<()>,
) -> nw_status {
    guard(|| Ok(handle.map_or(Ok(()), |handle| close(*handle))?))
}

/// Aborts a handle, unless it is null. The thread's last failure stays.
pub fn abort<T>(handle: Option<Box<T>>, abort: impl FnOnce(T)) {
    let _ = catch_unwind(AssertUnwindSafe(|| handle.map(|handle| abort(*handle))));
}

fn with_last<T>(look: impl FnOnce(&mut Last) -> T) -> Option<T> {
    LAST.try_with(|last| last.borrow_mut().as_mut().map(look)).ok().flatten()
}

fn text(index: usize, make: impl FnOnce(&Failure) -> String) -> *const c_char {
    let text = with_last(|Last(failure, texts)| {
        let make = || CString::new(make(failure).replace('\0', "\\0")).unwrap_or_default();
        texts[index].get_or_insert_with(make).as_ptr()
    });
    text.unwrap_or(c"".as_ptr())
}

/// Why this thread's last failed call failed: the address, the call, the cause and the way out.
/// It is never null, and lasts until the thread's next failure.
#[unsafe(no_mangle)]
extern "C" fn nw_error_message() -> *const c_char {
    text(0, |failure| match failure {
        Failure::Library(error) => error.to_string(),
        Failure::Argument(name, fault) => format!("nearwire: the argument `{name}` {fault}"),
        Failure::Panic(text) => format!("nearwire: internal error: {text}"),
    })
}

/// After NW_REJECTED, the server's own words, and otherwise "". It lasts as nw_error_message does.
#[unsafe(no_mangle)]
extern "C" fn nw_error_reason() -> *const c_char {
    text(1, |failure| match failure {
        Failure::Library(error) => error.reason().unwrap_or_default().into(),
        _ => String::new(),
    })
}

/// After NW_LAGGED, how many messages were lost, and otherwise 0.
#[unsafe(no_mangle)]
extern "C" fn nw_error_missed() -> u64 {
    let missed = with_last(|last| match &last.0 {
        Failure::Library(error) => error.missed(),
        _ => None,
    });
    missed.flatten().unwrap_or(0)
}

/// The errno of this thread's last failure: that of the system call, or else the nearest.
#[unsafe(no_mangle)]
extern "C" fn nw_error_errno() -> c_int {
    let errno = with_last(|last| match &last.0 {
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
