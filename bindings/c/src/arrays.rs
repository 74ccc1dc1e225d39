//! Messages that hold several arrays by name, and metadata in JSON.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use nearwire::arrays::{Arrays, Layout};

use crate::arguments::{bytes, required, slice, utf8};
use crate::array::{self, nw_array};
use crate::batch::nw_bytes;
use crate::loan::nw_loan;
use crate::results::{return_handle, return_value};
use crate::status::{Failure, Outcome, free, guard, nw_status};

/// The name, the type and the shape of one of a message's arrays.
#[repr(C)]
pub struct nw_named_array {
    /// UTF-8 of up to 1,024 bytes. No two arrays of a message have the same.
    name: *const c_char,
    array: nw_array,
}

/// The named arrays and the metadata of a message. Once that is freed, this can only be freed too.
pub struct nw_arrays(Arrays<'static>);

/// # Safety
///
/// `arrays` must be null or point to `count` items, each with a name and with an array that is valid
/// for [`array::layout`]. `meta` must be null or a string. All must outlive the result.
unsafe fn layout<'a>(
    arrays: *const nw_named_array,
    count: usize,
    meta: *const c_char,
) -> Outcome<Layout<'a>> {
    // SAFETY: the caller promises `count` items. They are `MaybeUninit` since a shape may be set
    // only in part.
    let arrays = unsafe { slice(arrays.cast::<MaybeUninit<nw_named_array>>(), count, "arrays") }?;
    let convert = |named: &MaybeUninit<nw_named_array>| {
        let named = named.as_ptr();
        // SAFETY: the caller has set the name to a string, or to null.
        let name = unsafe { utf8((*named).name, "arrays->name") }?;
        // SAFETY: the caller has set the array as that function asks.
        let array = unsafe { array::layout(&raw const (*named).array) }?;
        Ok((name, array))
    };
    let arrays = arrays.iter().map(convert).collect::<Outcome<Vec<_>>>()?;
    // SAFETY: `meta` is not null, so the caller promises a string there.
    let meta = if meta.is_null() { None } else { Some(unsafe { utf8(meta, "meta") }?) };
    Ok(Layout::new(arrays, meta)?)
}

/// The size of the loan for `count` named arrays and their metadata. `meta` is JSON of up to 16 MiB,
/// or null for none.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_arrays_size(
    arrays: *const nw_named_array,
    count: usize,
    meta: *const c_char,
    out: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    // SAFETY: the caller passes that many arrays, and a string or null.
    return_value(out, || Ok(unsafe { layout(arrays, count, meta) }?.message_len()))
}

/// Writes all but the arrays' items to a loan of nw_arrays_size bytes. `items` must have room for
/// `count` pointers, and gets the place of each array's items.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_arrays_write(
    arrays: *const nw_named_array,
    count: usize,
    meta: *const c_char,
    loan: Option<&mut nw_loan>,
    items: *mut *mut c_void,
) -> nw_status {
    guard(|| {
        if items.is_null() && count > 0 {
            return Err(Failure::Argument("items", "is null"));
        }
        // SAFETY: the caller passes that many arrays, and a string or null.
        let layout = unsafe { layout(arrays, count, meta) }?;
        let places = layout.write(&mut required(loan, "loan")?.0)?;
        for (index, place) in places.into_iter().enumerate() {
            // SAFETY: there is one place for each array, and the caller has room for that many.
            unsafe { items.add(index).write(place.as_mut_ptr().cast()) };
        }
        Ok(())
    })
}

/// Finds the named arrays in the bytes of a message or a request. All that the result gives points
/// into those. Bytes that were not sent as named arrays, or that have a damaged header, are
/// NW_INVALID_DATA. Free the result with nw_arrays_free.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_arrays_read(
    data: *const c_void,
    size: usize,
    out: Option<&mut MaybeUninit<Option<Box<nw_arrays>>>>,
) -> nw_status {
    return_handle(out, || {
        // SAFETY: the caller passes that many bytes, and keeps them while it uses the result.
        let message = unsafe { bytes(data, size) }?;
        Ok(nw_arrays(Arrays::read(message)?))
    })
}

/// Gives the array that has a name, and its items. If none has, that is NW_NOT_FOUND.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_arrays_find(
    arrays: Option<&nw_arrays>,
    name: *const c_char,
    array: Option<&mut MaybeUninit<nw_array>>,
    items: Option<&mut MaybeUninit<*const c_void>>,
) -> nw_status {
    return_value(items, || {
        let array = required(array, "array")?;
        // SAFETY: the caller passes a string.
        let name = unsafe { utf8(name, "name") }?;
        let (layout, items) = required(arrays, "arrays")?.0.get(name)?;
        array.write(nw_array::in_message(layout));
        Ok(items.as_ptr().cast())
    })
}

/// How many arrays there are. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_arrays_count(arrays: Option<&nw_arrays>) -> usize {
    arrays.map_or(0, |arrays| arrays.0.iter().len())
}

/// Gives an array with its name, and its items. `index` counts from 0, in the sender's order.
#[unsafe(no_mangle)]
extern "C" fn nw_arrays_get(
    arrays: Option<&nw_arrays>,
    index: usize,
    array: Option<&mut MaybeUninit<nw_named_array>>,
    items: Option<&mut MaybeUninit<*const c_void>>,
) -> nw_status {
    return_value(items, || {
        let array = required(array, "array")?;
        let found = required(arrays, "arrays")?.0.iter().nth(index);
        let (name, layout, items) =
            found.ok_or(Failure::Argument("index", "is past the last array"))?;
        // In a message a zero byte follows each name, so it is a C string where it lies.
        let name = name.as_ptr().cast();
        array.write(nw_named_array { name, array: nw_array::in_message(layout) });
        Ok(items.as_ptr().cast())
    })
}

/// The metadata as the sender's JSON text, with no NUL after it. Its data is null if there is none,
/// and for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_arrays_meta(arrays: Option<&nw_arrays>) -> nw_bytes {
    nw_bytes::or_null(arrays.and_then(|arrays| arrays.0.meta()).map(str::as_bytes))
}

/// Frees what nw_arrays_read gave. The names, the items and the metadata stay with their message.
#[unsafe(no_mangle)]
extern "C" fn nw_arrays_free(arrays: Option<Box<nw_arrays>>) {
    free(arrays);
}
