//! Tells whether an object is being freed together with an exception's traceback.
//!
//! The variables of a function that raises live on in its frame object, which the traceback holds.
//! When they go at last, the exception is over, and Python has no call that tells this from a
//! plain return. The C stack does: only a frame object that outlived its call frees variables.
//! It also shows a generator being closed, which from Python 3.12 on may raise nothing at all.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

/// How many C frames are searched. That is enough for a few containers, or for a generator's
/// `finally`, between the variable and the object.
const DEPTH: usize = 64;

const CONTINUE: c_int = 0;
const STOP: c_int = 4;

// The unwinder that Rust's own panics use.
unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetRegionStart(context: *mut c_void) -> usize;
}

/// The addresses of the interpreter's functions that the search looks for.
struct Functions {
    free_frame: [usize; 2],
    close_generator: [usize; 2],
    free_traceback: [usize; 2],
}

static FUNCTIONS: PyOnceLock<Functions> = PyOnceLock::new();

/// What the interpreter is in the middle of freeing.
#[derive(Default)]
pub struct Freeing {
    /// A frame object that outlived its call.
    pub traceback: bool,
    /// A generator that had not run to its end.
    pub generator: bool,
}

struct Search<'a> {
    /// Is given each function on the stack, and says whether the search is over.
    is_done: &'a mut dyn FnMut(usize) -> bool,
    frames_left: usize,
}

/// Looks up the functions at import, since nothing can be imported while the interpreter exits.
pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let types = py.import("types")?;
    let function = |name, slot| {
        let kind = types.getattr(name)?.cast_into::<PyType>()?;
        // SAFETY: every type has these slots, and they are only compared.
        Ok::<_, PyErr>(unsafe { ffi::PyType_GetSlot(kind.as_type_ptr(), slot) }.addr())
    };
    let free_frame =
        [function("FrameType", ffi::Py_tp_dealloc)?, function("FrameType", ffi::Py_tp_clear)?];
    let close_generator = [
        function("GeneratorType", ffi::Py_tp_dealloc)?,
        function("GeneratorType", ffi::Py_tp_finalize)?,
    ];
    let free_traceback = [
        function("TracebackType", ffi::Py_tp_dealloc)?,
        function("TracebackType", ffi::Py_tp_clear)?,
    ];
    FUNCTIONS.get_or_init(py, || Functions { free_frame, close_generator, free_traceback });
    Ok(())
}

/// Searches the C stack above the caller, which is a drop, for what set that drop off.
pub fn freeing(py: Python<'_>) -> Freeing {
    let mut found = Freeing::default();
    let Some(wanted) = FUNCTIONS.get(py) else { return found };
    search(&mut |function| {
        found.traceback = wanted.free_frame.contains(&function);
        found.generator |= wanted.close_generator.contains(&function);
        found.traceback
    });
    found
}

/// Whether a traceback itself is being freed. That tells why a frame object is, which after a plain
/// return goes by itself.
pub fn is_freeing_traceback(py: Python<'_>) -> bool {
    let mut is_found = false;
    let Some(wanted) = FUNCTIONS.get(py) else { return false };
    search(&mut |function| {
        // Only the garbage collector clears a frame, which then has outlived its call.
        is_found = wanted.free_traceback.contains(&function) || function == wanted.free_frame[1];
        is_found
    });
    is_found
}

fn search(is_done: &mut dyn FnMut(usize) -> bool) {
    let mut search = Search { is_done, frames_left: DEPTH };
    // SAFETY: the argument is a `Search` that nothing else uses during the call.
    unsafe { _Unwind_Backtrace(visit, (&raw mut search).cast()) };
}

/// # Safety
///
/// `context` must come from the unwinder, and `search` must point to a live [`Search`] that nothing
/// else uses.
unsafe extern "C" fn visit(context: *mut c_void, search: *mut c_void) -> c_int {
    // SAFETY: the caller promises that both pointers are valid, and that `search` is not shared.
    let (function, search) =
        unsafe { (_Unwind_GetRegionStart(context), &mut *search.cast::<Search<'_>>()) };
    search.frames_left -= 1;
    if (search.is_done)(function) || search.frames_left == 0 { STOP } else { CONTINUE }
}
