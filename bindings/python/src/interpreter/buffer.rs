//! Both sides of Python's buffer protocol.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::threads;

/// The longest copy that is made with the GIL held.
pub const MAX_COPY_WITH_GIL: usize = 64 << 10;

/// A buffer from `PyObject_GetBuffer`, which is released on drop.
struct Borrowed<'a>(&'a mut ffi::Py_buffer);

impl<'a> Borrowed<'a> {
    /// Borrows the buffer of `object`, which until the drop can be neither resized nor freed.
    #[inline]
    fn new(object: &Bound<'_, PyAny>, view: &'a mut MaybeUninit<ffi::Py_buffer>) -> PyResult<Self> {
        threads::allow_exit();
        // SAFETY: the call fills `view` unless it fails, and `view` cannot move while it is lent.
        unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_FULL_RO) != 0
            {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(Self(view.assume_init_mut()))
        }
    }

    fn holds_objects(&self) -> bool {
        // SAFETY: a buffer's format is null or a string, which lives as long as it does.
        let format =
            NonNull::new(self.0.format).map(|text| unsafe { CStr::from_ptr(text.as_ptr()) });
        format.is_some_and(holds_objects)
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        // SAFETY: the buffer has not been released yet, and the thread is still attached.
        unsafe { ffi::PyBuffer_Release(self.0) }
    }
}

/// Runs `work` on `len` bytes, and releases the GIL if that takes a while.
#[inline]
pub fn without_gil_if_long<T: Send>(
    py: Python<'_>,
    len: usize,
    work: impl FnOnce() -> T + Send,
) -> T {
    if len <= MAX_COPY_WITH_GIL { work() } else { py.detach(work) }
}

#[inline]
pub fn copy_bytes(py: Python<'_>, to: &mut [u8], from: &[u8]) {
    without_gil_if_long(py, from.len(), || to.copy_from_slice(from));
}

/// The order in which the items of a buffer with several dimensions are read.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Order {
    C = b'C',
    /// C's or Fortran's, whichever they are stored in.
    Stored = b'A',
}

/// A buffer that can be neither resized nor freed until this is dropped, so that the lengths of
/// several can be added up before they are copied.
pub enum Pinned<'py> {
    Bytes(Bound<'py, PyBytes>),
    /// A `Py_buffer` can point into itself, so it must not move.
    Other(Python<'py>, Box<ffi::Py_buffer>, Order),
}

impl<'py> Pinned<'py> {
    #[inline]
    pub fn new(object: &Bound<'py, PyAny>, order: Order) -> PyResult<Self> {
        if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            return Ok(Self::Bytes(bytes.clone()));
        }
        let mut view = Box::new_uninit();
        let borrowed = Borrowed::new(object, &mut view)?;
        if borrowed.holds_objects() {
            return Err(PyTypeError::new_err("a buffer of Python objects cannot be sent"));
        }
        std::mem::forget(borrowed);
        // SAFETY: `Borrowed::new` has filled the view, and releasing it is now up to this value.
        Ok(Self::Other(object.py(), unsafe { view.assume_init() }, order))
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.as_bytes().len(),
            Self::Other(_, view, _) => view.len as usize,
        }
    }

    /// `to` must have the buffer's length.
    #[inline]
    pub fn copy_to(&self, to: &mut [u8]) -> PyResult<()> {
        assert_eq!(to.len(), self.len());
        match self {
            _ if to.is_empty() => {}
            Self::Bytes(bytes) => copy_bytes(bytes.py(), to, bytes.as_bytes()),
            // SAFETY: the buffer is held, so its memory stays, and `to` has room for all of it. As
            // for a socket, it is the caller's part not to write to it meanwhile.
            Self::Other(py, view, order) => unsafe {
                let order = *order as u8 as _;
                if ffi::PyBuffer_IsContiguous(&**view, order) != 0 {
                    copy_bytes(*py, to, std::slice::from_raw_parts(view.buf.cast(), to.len()));
                } else if ffi::PyBuffer_ToContiguous(
                    to.as_mut_ptr().cast(),
                    &**view,
                    view.len,
                    order,
                ) != 0
                {
                    return Err(PyErr::fetch(*py));
                }
            },
        }
        Ok(())
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        if let Self::Other(_, view, _) = self {
            drop(Borrowed(view));
        }
    }
}

/// Calls `read` with the bytes of any buffer, in C order. A strided buffer is copied first.
///
/// Python cannot lock a buffer's contents, so a program that races with its own send can change
/// them, as it can under `socket.send`. That may garble this one message but nothing else, so
/// code that validates the bytes before it sends them works on a [`snapshot`].
#[inline(always)]
pub fn with_bytes<T>(
    object: &Bound<'_, PyAny>,
    read: impl FnOnce(&[u8]) -> PyResult<T>,
) -> PyResult<T> {
    match object.cast_exact::<PyBytes>() {
        Ok(bytes) => read(bytes.as_bytes()),
        Err(_) => with_buffer(object, read),
    }
}

#[inline(never)]
fn with_buffer<T>(
    object: &Bound<'_, PyAny>,
    read: impl FnOnce(&[u8]) -> PyResult<T>,
) -> PyResult<T> {
    let mut view = MaybeUninit::uninit();
    let view = Borrowed::new(object, &mut view)?;
    if view.holds_objects() {
        return Err(PyTypeError::new_err("a buffer of Python objects cannot be sent"));
    }
    let (len, order) = (view.0.len as usize, b'C' as _);
    if len == 0 {
        return read(&[]);
    }
    // SAFETY: the buffer is held, so its memory stays. As for a socket, it is the caller's part
    // not to write to it meanwhile.
    unsafe {
        if ffi::PyBuffer_IsContiguous(view.0, order) != 0 {
            return read(std::slice::from_raw_parts(view.0.buf.cast(), len));
        }
    }
    let mut copy = try_allocate(len)?;
    // SAFETY: `copy` has room for `len` bytes, and the call writes them all unless it fails.
    unsafe {
        if ffi::PyBuffer_ToContiguous(copy.as_mut_ptr().cast(), view.0, view.0.len, order) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        copy.set_len(len);
    }
    read(&copy)
}

/// Calls `fill` with the bytes of a writable buffer that is contiguous in C order.
pub fn with_writable<T>(
    object: &Bound<'_, PyAny>,
    fill: impl FnOnce(&mut [u8]) -> PyResult<T>,
) -> PyResult<T> {
    let mut view = MaybeUninit::uninit();
    let view = Borrowed::new(object, &mut view)?;
    let refuse = |cause: &'static str| Err(PyTypeError::new_err(cause));
    if view.0.readonly != 0 {
        return refuse("cannot receive into a read-only buffer; pass one such as a bytearray");
    }
    if view.holds_objects() {
        return refuse("cannot receive into a buffer of Python objects");
    }
    if view.0.len == 0 {
        return fill(&mut []);
    }
    // SAFETY: the buffer is held.
    if unsafe { ffi::PyBuffer_IsContiguous(view.0, b'C' as _) } == 0 {
        return refuse("cannot receive into a buffer that is not contiguous in C order");
    }
    // SAFETY: the buffer is held, so its `len` writable bytes stay. As for a socket, it is the
    // caller's part not to use them meanwhile.
    fill(unsafe { std::slice::from_raw_parts_mut(view.0.buf.cast(), view.0.len as usize) })
}

/// Whether a buffer's `struct` format has the code `O`, for a pointer to a Python object.
fn holds_objects(format: &CStr) -> bool {
    // Field names stand between colons, as in `T{i:Order:}`, so every second part is skipped.
    let mut type_codes = format.to_bytes().split(|&byte| byte == b':').step_by(2);
    type_codes.any(|codes| codes.contains(&b'O'))
}

fn try_allocate(len: usize) -> PyResult<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| PyMemoryError::new_err(()))?;
    Ok(bytes)
}

/// A copy of `bytes` that no other thread can change.
pub fn snapshot(bytes: &[u8]) -> PyResult<Vec<u8>> {
    let mut copy = try_allocate(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

/// Like `PyBytes::new`, but raises `MemoryError` where that panics.
pub fn to_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    // SAFETY: the call reads `bytes`, and gives a new `bytes` object or null.
    unsafe {
        let copy = ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as _);
        Ok(Bound::from_owned_ptr_or_err(py, copy)?.cast_into_unchecked())
    }
}

/// Fills in `view` for a `__getbuffer__` method.
///
/// # Safety
///
/// `view` must be the one that the method was given. `bytes` must stay valid for as long as `owner`
/// lives, and allow writes if `writable` is set.
pub unsafe fn export(
    owner: &Bound<'_, PyAny>,
    bytes: NonNull<[u8]>,
    writable: bool,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let (start, len, read_only) = (bytes.as_ptr().cast(), bytes.len() as _, (!writable).into());
    // SAFETY: the view takes a reference to `owner`, which by the caller's promise keeps `bytes`.
    match unsafe { ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, len, read_only, flags) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(owner.py())),
    }
}
