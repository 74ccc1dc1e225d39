//! Hands results to C, through the pointers that it passes for them.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use crate::arguments::{required, utf8};
use crate::pool::{self, Pooled};
use crate::status::{Outcome, guard, nw_status};

/// Sets the place for a new handle to null, which it stays unless the call succeeds.
#[inline(always)]
pub fn clear<'a, T>(
    out: Option<&'a mut MaybeUninit<Option<Box<T>>>>,
    name: &'static str,
) -> Outcome<&'a mut Option<Box<T>>> {
    Ok(required(out, name)?.write(None))
}

/// Runs a call whose result is a new handle. `out` is checked first, so that a null one cannot
/// cost a message that `make` has taken.
#[inline(always)]
pub fn return_handle<T>(
    out: Option<&mut MaybeUninit<Option<Box<T>>>>,
    make: impl FnOnce() -> Outcome<T>,
) -> nw_status {
    guard(|| {
        let out = clear(out, "out")?;
        *out = Some(Box::new(make()?));
        Ok(())
    })
}

/// Like [`return_handle`], for a handle that has a pool.
#[inline(always)]
pub fn return_pooled<T: Pooled>(
    out: Option<&mut MaybeUninit<Option<pool::Box<T>>>>,
    make: impl FnOnce() -> Outcome<T>,
) -> nw_status {
    guard(|| {
        let out = required(out, "out")?.write(None);
        *out = Some(pool::Box::new(make()?));
        Ok(())
    })
}

/// Runs a call whose result is a plain value.
#[inline(always)]
pub fn return_value<T>(
    out: Option<&mut MaybeUninit<T>>,
    make: impl FnOnce() -> Outcome<T>,
) -> nw_status {
    guard(|| {
        let out = required(out, "out")?;
        out.write(make()?);
        Ok(())
    })
}

/// Runs a call that opens an end by its address.
///
/// # Safety
///
/// `address` must be null, or a NUL-terminated string that outlives the call.
pub unsafe fn return_opened<End, Handle: From<End>>(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<Handle>>>>,
    open: impl FnOnce(&str) -> nearwire::Result<End>,
) -> nw_status {
    return_handle(out, || {
        // SAFETY: this function asks of its caller what `utf8` does.
        let address = unsafe { utf8(address, "address") }?;
        Ok(open(address)?.into())
    })
}

/// Copies text that came from C or from the library, and so has no NUL.
pub fn to_c(text: impl AsRef<str>) -> CString {
    CString::new(text.as_ref()).unwrap_or_default()
}

/// Implements `From<$end>` for a handle that holds the end and a C copy of its address. `$pooled`
/// are the handles that the end gives out, whose pools are made ready.
macro_rules! handle_from_end {
    ($handle:ty, $end:ty $(, $pooled:ty)*) => {
        impl From<$end> for $handle {
            fn from(end: $end) -> Self {
                $(<$pooled as $crate::pool::Pooled>::pool().touch();)*
                let address = $crate::results::to_c(end.address());
                Self { end, address }
            }
        }
    };
}
pub(crate) use handle_from_end;
