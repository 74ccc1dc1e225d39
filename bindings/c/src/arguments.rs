//! Checks and converts what C passes, and the bodies that several calls share.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nearwire::Address;
use nearwire::embed::Source;

use crate::status::{Failure, Outcome, guard, nw_status};

#[inline(always)]
pub fn timeout(nanoseconds: i64) -> Option<Duration> {
    u64::try_from(nanoseconds).ok().map(Duration::from_nanos)
}

#[inline(always)]
pub fn given<T>(pointer: Option<T>, name: &'static str) -> Outcome<T> {
    match pointer {
        Some(pointer) => Ok(pointer),
        None => Err(Failure::Argument(name, "is null")),
    }
}

/// The place for a new handle, which is null until the call succeeds.
#[inline(always)]
pub fn place<'a, T>(
    out: Option<&'a mut MaybeUninit<Option<Box<T>>>>,
    name: &'static str,
) -> Outcome<&'a mut Option<Box<T>>> {
    Ok(given(out, name)?.write(None))
}

/// # Safety
///
/// `data` must be null, or point to `count` items that outlive the call.
#[inline(always)]
pub unsafe fn items<'a, T>(data: *const T, count: usize, name: &'static str) -> Outcome<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if data.is_null() => Err(Failure::Argument(name, "is null")),
        _ if count > isize::MAX as usize / size_of::<T>() => {
            Err(Failure::Argument(name, "cannot be that long"))
        }
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(data, count) }),
    }
}

/// # Safety
///
/// As for [`items`].
#[inline(always)]
pub unsafe fn bytes<'a>(data: *const c_void, size: usize) -> Outcome<&'a [u8]> {
    // SAFETY: the caller's promise.
    unsafe { items(data.cast(), size, "data") }
}

/// # Safety
///
/// `text` must be null, or a string that outlives the call.
pub unsafe fn string<'a>(text: *const c_char, name: &'static str) -> Outcome<&'a CStr> {
    // SAFETY: the caller's promise.
    given((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }), name)
}

/// # Safety
///
/// As for [`string`].
pub unsafe fn text<'a>(text: *const c_char, name: &'static str) -> Outcome<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { string(text, name) }?.to_str().map_err(|_| Failure::Argument(name, "is not UTF-8"))
}

pub fn to_c(address: &Address) -> CString {
    CString::new(address.as_ref()).unwrap_or_default()
}

/// # Safety
///
/// As for [`string`].
pub unsafe fn open<T>(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<T>>>>,
    open: impl FnOnce(&str) -> nearwire::Result<T>,
) -> nw_status {
    guard(|| {
        let out = place(out, "out")?;
        // SAFETY: the caller's promise.
        *out = Some(Box::new(open(unsafe { text(address, "address") }?)?));
        Ok(())
    })
}

/// Puts a new handle in `out`.
#[inline(always)]
pub fn give<T>(
    out: Option<&mut MaybeUninit<Option<Box<T>>>>,
    make: impl FnOnce() -> Outcome<T>,
) -> nw_status {
    guard(|| {
        let out = place(out, "out")?;
        *out = Some(Box::new(make()?));
        Ok(())
    })
}

/// Puts a plain value in `out`.
#[inline(always)]
pub fn tell<T>(out: Option<&mut MaybeUninit<T>>, make: impl FnOnce() -> Outcome<T>) -> nw_status {
    guard(|| {
        given(out, "out")?.write(make()?);
        Ok(())
    })
}

pub fn descriptor(end: &mut impl Source) -> Outcome<c_int> {
    Ok(end.descriptor()?.as_raw_fd())
}
