//! Checks the arguments that C passes, and converts them to Rust's types.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::status::{Failure, Outcome};

/// A negative timeout means no limit, which is `None`.
#[inline(always)]
pub fn timeout(nanoseconds: i64) -> Option<Duration> {
    u64::try_from(nanoseconds).ok().map(Duration::from_nanos)
}

/// Refuses a null pointer, with an error that names the argument.
#[inline(always)]
pub fn required<T>(pointer: Option<T>, name: &'static str) -> Outcome<T> {
    match pointer {
        Some(pointer) => Ok(pointer),
        None => Err(Failure::Argument(name, "is null")),
    }
}

/// An empty slice may have a null pointer.
///
/// # Safety
///
/// `data` must be null, or point to `count` items that outlive the call.
#[inline(always)]
pub unsafe fn slice<'a, T>(data: *const T, count: usize, name: &'static str) -> Outcome<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if data.is_null() => Err(Failure::Argument(name, "is null")),
        _ if count > isize::MAX as usize / size_of::<T>() => {
            Err(Failure::Argument(name, "cannot be that long"))
        }
        // SAFETY: `data` is not null, so the caller promises `count` items there.
        _ => Ok(unsafe { std::slice::from_raw_parts(data, count) }),
    }
}

/// # Safety
///
/// `data` must be null, or point to `size` bytes that outlive the call.
#[inline(always)]
pub unsafe fn bytes<'a>(data: *const c_void, size: usize) -> Outcome<&'a [u8]> {
    // SAFETY: this function asks of its caller what `slice` does.
    unsafe { slice(data.cast(), size, "data") }
}

/// A buffer for the library to fill. An empty one may have a null pointer.
///
/// # Safety
///
/// `buffer` must be null, or point to `size` writable bytes that nothing else uses during the call.
#[inline(always)]
pub unsafe fn writable<'a>(buffer: *mut c_void, size: usize) -> Outcome<&'a mut [u8]> {
    match size {
        0 => Ok(&mut []),
        _ if buffer.is_null() => Err(Failure::Argument("buffer", "is null")),
        _ if size > isize::MAX as usize => Err(Failure::Argument("buffer", "cannot be that long")),
        // SAFETY: `buffer` is not null, so the caller promises `size` bytes there. They are only
        // written, never read.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(buffer.cast(), size) }),
    }
}

/// # Safety
///
/// `text` must be null, or a NUL-terminated string that outlives the call.
pub unsafe fn c_string<'a>(text: *const c_char, name: &'static str) -> Outcome<&'a CStr> {
    if text.is_null() {
        return Err(Failure::Argument(name, "is null"));
    }
    // SAFETY: `text` is not null, so the caller promises a string there.
    Ok(unsafe { CStr::from_ptr(text) })
}

/// # Safety
///
/// `text` must be null, or a NUL-terminated string that outlives the call.
pub unsafe fn utf8<'a>(text: *const c_char, name: &'static str) -> Outcome<&'a str> {
    // SAFETY: this function asks of its caller what `c_string` does.
    let text = unsafe { c_string(text, name) }?;
    text.to_str().map_err(|_| Failure::Argument(name, "is not UTF-8"))
}

/// Refuses a number that is not an open descriptor.
///
/// # Safety
///
/// If `fd` is open, it must stay open for as long as the result is used.
pub unsafe fn open_fd<'a>(fd: c_int, name: &'static str) -> Outcome<BorrowedFd<'a>> {
    if !nearwire_sys::fd::is_open(fd) {
        return Err(Failure::Argument(name, "has a descriptor that is not open"));
    }
    // SAFETY: the descriptor is open, and the caller keeps it so.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}
