//! Arrays to and from NumPy.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use nearwire::array::Layout;

use crate::arguments::{bytes, required, utf8};
use crate::loan::nw_loan;
use crate::results::return_value;
use crate::status::{Failure, Outcome, nw_status};

/// The most dimensions of an array, as in NumPy.
pub const NW_MAX_DIMENSIONS: usize = 64;

const _: () = assert!(NW_MAX_DIMENSIONS == nearwire::array::MOST_DIMENSIONS);

/// The type and the shape of an array. Its items lie in C order.
#[repr(C)]
pub struct nw_array {
    /// NumPy's name for the items, such as "<f4" or "|u1", or JSON for records.
    dtype: *const c_char,
    /// The bytes in one item.
    item_size: usize,
    /// The number of dimensions. Only that many lengths of `shape` are read.
    ndim: usize,
    shape: [usize; NW_MAX_DIMENSIONS],
}

impl nw_array {
    /// Describes an array that was read from a message. There a zero byte follows the dtype, so it
    /// is a C string where it lies.
    pub fn in_message(layout: &Layout<'_>) -> Self {
        let ndim = layout.shape().len();
        let mut shape = [0; NW_MAX_DIMENSIONS];
        shape[..ndim].copy_from_slice(layout.shape());
        Self { dtype: layout.dtype().as_ptr().cast(), item_size: layout.item_size(), ndim, shape }
    }
}

/// # Safety
///
/// `array` must be null, or point to one that has its first three fields and `ndim` lengths set.
pub unsafe fn layout<'a>(array: *const nw_array) -> Outcome<Layout<'a>> {
    if array.is_null() {
        return Err(Failure::Argument("array", "is null"));
    }
    // SAFETY: the caller has set these fields. They are read one by one, since a reference to the
    // whole struct would also cover the lengths that it may not have set.
    let (dtype, item_size, ndim) = unsafe { ((*array).dtype, (*array).item_size, (*array).ndim) };
    if ndim > NW_MAX_DIMENSIONS {
        return Err(Failure::Argument("array", "has more than NW_MAX_DIMENSIONS"));
    }
    // SAFETY: `shape` has room for `ndim` lengths, and the caller has set that many.
    let shape = unsafe { std::slice::from_raw_parts((&raw const (*array).shape).cast(), ndim) };
    // SAFETY: the caller has set `dtype` to a string, or to null.
    let dtype = unsafe { utf8(dtype, "array->dtype") }?;
    Ok(Layout::new(dtype, item_size, shape)?)
}

/// The size of the loan for an array: its header and its items.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_array_size(
    array: *const nw_array,
    out: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    // SAFETY: the caller passes an array.
    return_value(out, || Ok(unsafe { layout(array) }?.message_len()))
}

/// Writes an array's header to a loan of nw_array_size bytes, and gives the place of its items.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_array_write(
    array: *const nw_array,
    loan: Option<&mut nw_loan>,
    items: Option<&mut MaybeUninit<*mut c_void>>,
) -> nw_status {
    return_value(items, || {
        // SAFETY: the caller passes an array.
        let layout = unsafe { layout(array) }?;
        let items = layout.write(&mut required(loan, "loan")?.0)?;
        Ok(items.as_mut_ptr().cast())
    })
}

/// Reads the array in the bytes of a message or a request. Its dtype and items point into those.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_array_read(
    data: *const c_void,
    size: usize,
    array: Option<&mut MaybeUninit<nw_array>>,
    items: Option<&mut MaybeUninit<*const c_void>>,
) -> nw_status {
    return_value(items, || {
        // SAFETY: the caller passes that many bytes.
        let (layout, items) = Layout::read(unsafe { bytes(data, size) }?)?;
        required(array, "array")?.write(nw_array::in_message(&layout));
        Ok(items.as_ptr().cast())
    })
}
