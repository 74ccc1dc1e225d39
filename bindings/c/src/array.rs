//! Arrays to and from NumPy.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use nearwire::array::Layout;

use crate::arguments::{bytes, given, tell, text};
use crate::message::nw_loan;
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
    /// How many lengths of `shape` count.
    ndim: usize,
    shape: [usize; NW_MAX_DIMENSIONS],
}

/// # Safety
///
/// `array` must be null, or point to one that has its first three fields and `ndim` lengths set.
unsafe fn layout<'a>(array: *const nw_array) -> Outcome<Layout<'a>> {
    let array = given((!array.is_null()).then_some(array), "array")?;
    // SAFETY: the caller's promise. No reference covers the lengths that may not be set.
    unsafe {
        if (*array).ndim > NW_MAX_DIMENSIONS {
            return Err(Failure::Argument("array", "has more than NW_MAX_DIMENSIONS"));
        }
        let shape = std::slice::from_raw_parts((&raw const (*array).shape).cast(), (*array).ndim);
        Ok(Layout::new(text((*array).dtype, "array->dtype")?, (*array).item_size, shape)?)
    }
}

/// The size of the loan for an array: its header and its items.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_array_size(
    array: *const nw_array,
    out: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    // SAFETY: the caller passes an array.
    tell(out, || Ok(unsafe { layout(array) }?.message_len()))
}

/// Writes an array's header to a loan of nw_array_size bytes, and gives the place of its items.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_array_write(
    array: *const nw_array,
    loan: Option<&mut nw_loan>,
    items: Option<&mut MaybeUninit<*mut c_void>>,
) -> nw_status {
    tell(items, || {
        // SAFETY: the caller passes an array.
        Ok(unsafe { layout(array) }?.write(&mut given(loan, "loan")?.0)?.as_mut_ptr().cast())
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
    tell(items, || {
        // SAFETY: the caller passes that many bytes.
        let (layout, items) = Layout::read(unsafe { bytes(data, size) }?)?;
        let (ndim, mut shape) = (layout.shape().len(), [0; NW_MAX_DIMENSIONS]);
        shape[..ndim].copy_from_slice(layout.shape());
        let (dtype, item_size) = (layout.dtype().as_ptr().cast(), layout.item_size());
        given(array, "array")?.write(nw_array { dtype, item_size, ndim, shape });
        Ok(items.as_ptr().cast())
    })
}
