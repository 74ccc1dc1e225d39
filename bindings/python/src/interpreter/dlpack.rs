//! Both sides of DLPack, through which array libraries share memory. The structs are those of
//! `dlpack.h`, version 1.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use pyo3::{ffi, intern};

use super::threads;

/// A device type, and the number of the device.
pub type Device = (i32, i32);
pub const CPU: Device = (1, 0);
/// The device types of ordinary memory: plain, and pinned by CUDA or ROCm.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];

const VERSION: [u32; 2] = [1, 0];
const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    dimensions: i32,
    dtype: DataType,
    shape: *const i64,
    /// In items. Null stands for C order.
    strides: *const i64,
    byte_offset: u64,
}

type Deleter<T> = Option<unsafe extern "C" fn(*mut T)>;

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    tensor: Tensor,
}

/// The device of a tensor that the CPU cannot read.
pub struct OtherDevice(pub i32);

/// Another library's tensor.
pub struct Imported<'py> {
    /// It is never marked as used, so its own destructor releases the tensor.
    _capsule: Bound<'py, PyCapsule>,
    first_item: *const u8,
    pub dtype: DataType,
    pub shape: Vec<usize>,
    /// In items.
    strides: Option<Vec<isize>>,
}

/// Borrows the tensor of an object that has `__dlpack__`.
pub fn import<'py>(object: &Bound<'py, PyAny>) -> PyResult<Result<Imported<'py>, OtherDevice>> {
    let py = object.py();
    threads::allow_exit();
    // Asking a GPU for its tensor could wait for that, or fail with a less helpful error.
    if let Some(find_device) = object.getattr_opt(intern!(py, "__dlpack_device__"))? {
        let (kind, _): (i32, Bound<'_, PyAny>) = find_device.call0()?.extract()?;
        if !HOST_DEVICES.contains(&kind) {
            return Ok(Err(OtherDevice(kind)));
        }
    }
    let export = object.getattr(intern!(py, "__dlpack__"))?;
    let newest = [("max_version", (VERSION[0], VERSION[1]))].into_py_dict(py)?;
    let capsule = match export.call((), Some(&newest)) {
        // This is how the protocol finds a library from before version 1.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call0(),
        capsule => capsule,
    };
    let capsule = capsule?.cast_into::<PyCapsule>()?;
    let tensor = tensor_in(&capsule)?;
    if !HOST_DEVICES.contains(&tensor.device[0]) {
        return Ok(Err(OtherDevice(tensor.device[0])));
    }
    let invalid = || PyBufferError::new_err("__dlpack__ gave a tensor with an impossible shape");
    let dimensions = usize::try_from(tensor.dimensions).map_err(|_| invalid())?;
    let numbers = |first: *const i64| {
        // SAFETY: the protocol promises a number for each dimension, for as long as the capsule lives.
        (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, dimensions) })
    };
    let shape = numbers(tensor.shape).unwrap_or_default().iter().map(|&len| usize::try_from(len));
    let shape: Vec<_> = shape.collect::<Result<_, _>>().map_err(|_| invalid())?;
    if shape.len() != dimensions || (tensor.data.is_null() && !shape.contains(&0)) {
        return Err(invalid());
    }
    Ok(Ok(Imported {
        first_item: tensor.data.wrapping_add(tensor.byte_offset as usize),
        dtype: tensor.dtype,
        shape,
        strides: numbers(tensor.strides).map(|all| all.iter().map(|&n| n as isize).collect()),
        _capsule: capsule,
    }))
}

fn tensor_in(capsule: &Bound<'_, PyCapsule>) -> PyResult<Tensor> {
    if capsule.is_valid_checked(Some(UNVERSIONED)) {
        let managed = capsule.pointer_checked(Some(UNVERSIONED))?.cast::<Unversioned>();
        // SAFETY: a capsule of this name points to this struct.
        return Ok(unsafe { managed.as_ref() }.tensor);
    }
    let managed = capsule.pointer_checked(Some(VERSIONED))?.cast::<Versioned>().as_ptr();
    // SAFETY: a capsule of this name starts with its version, and with this one it has this struct.
    unsafe {
        match (*managed).version {
            [major, _] if major == VERSION[0] => Ok((*managed).tensor),
            [major, _] => Err(PyBufferError::new_err(format!("DLPack {major} is not supported"))),
        }
    }
}

/// Where a tensor's items lie, for a copy that runs without the GIL.
pub struct Items<'a> {
    first: *const u8,
    /// The length and the stride in bytes of each dimension outside a run.
    outer: Vec<(usize, isize)>,
    /// The bytes that lie together, in C order.
    run: usize,
    tensor: std::marker::PhantomData<&'a ()>,
}

// SAFETY: the items are only read, and the borrowed tensor keeps them alive.
unsafe impl Send for Items<'_> {}

impl Imported<'_> {
    /// The shape must have been checked not to overflow.
    pub fn items(&self) -> Items<'_> {
        let item_size = usize::from(self.dtype.bits / 8);
        let (mut outer, mut run) = (Vec::new(), item_size);
        for (index, &len) in self.shape.iter().enumerate().rev().filter(|&(_, &len)| len != 1) {
            let stride =
                self.strides.as_ref().map(|all| all[index].wrapping_mul(item_size as isize));
            match stride {
                Some(stride) if !outer.is_empty() || stride != run as isize => {
                    outer.insert(0, (len, stride));
                }
                _ => run *= len,
            }
        }
        Items { first: self.first_item, outer, run, tensor: std::marker::PhantomData }
    }
}

impl Items<'_> {
    /// Copies the items in C order, unless `to` has another length than they have.
    pub fn copy_to(self, to: &mut [u8]) {
        let len = self.outer.iter().map(|&(len, _)| len).product::<usize>() * self.run;
        if len == to.len() && len > 0 {
            // SAFETY: the shape and the strides are the tensor's own.
            unsafe { gather(to, self.first, &self.outer, self.run) }
        }
    }
}

/// # Safety
///
/// `from` and `outer` must describe readable runs of `run` bytes that together fill `to`.
unsafe fn gather(to: &mut [u8], from: *const u8, outer: &[(usize, isize)], run: usize) {
    // SAFETY: the caller's promise. Each step along the first dimension starts a smaller such tensor.
    unsafe {
        match (outer, run) {
            ([], _) => copy_runs(to, from, 0, run),
            // With a constant length, the copy of a single item is one instruction.
            (&[(_, stride)], 1) => copy_runs(to, from, stride, 1),
            (&[(_, stride)], 2) => copy_runs(to, from, stride, 2),
            (&[(_, stride)], 4) => copy_runs(to, from, stride, 4),
            (&[(_, stride)], _) => copy_runs(to, from, stride, run),
            (&[(len, stride), ref inner @ ..], _) => {
                for (index, to) in to.chunks_exact_mut(to.len() / len).enumerate() {
                    gather(to, from.offset(index as isize * stride), inner, run);
                }
            }
        }
    }
}

/// # Safety
///
/// As for [`gather`], with one dimension.
#[inline(always)]
unsafe fn copy_runs(to: &mut [u8], from: *const u8, stride: isize, run: usize) {
    for (index, to) in to.chunks_exact_mut(run).enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            from.offset(index as isize * stride).copy_to_nonoverlapping(to.as_mut_ptr(), run)
        };
    }
}

/// What an exported tensor points to. The managed struct comes first, so that a pointer to it is
/// one to all of this.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _shape_and_strides: Vec<i64>,
    _owner: Py<PyAny>,
}

/// A capsule with a writable tensor in C order, for a `__dlpack__` method.
///
/// # Safety
///
/// `items` must hold a tensor of this type and shape, and stay valid for as long as `owner` lives.
pub unsafe fn export<'py>(
    owner: &Bound<'py, PyAny>,
    items: NonNull<[u8]>,
    dtype: DataType,
    shape: &[usize],
    is_versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let stride = |index: usize| shape[index + 1..].iter().product::<usize>();
    let numbers = shape.iter().copied().chain((0..shape.len()).map(stride));
    let numbers: Vec<_> = numbers.map(|number| number as i64).collect();
    let tensor = Tensor {
        data: items.as_ptr().cast(),
        device: [CPU.0, CPU.1],
        dimensions: shape.len() as i32,
        dtype,
        shape: numbers.as_ptr(),
        strides: numbers[shape.len()..].as_ptr(),
        byte_offset: 0,
    };
    let context = std::ptr::null_mut();
    if is_versioned {
        let deleter = Some(delete::<Versioned> as _);
        capsule(owner, Versioned { version: VERSION, context, deleter, flags: 0, tensor }, numbers)
    } else {
        let deleter = Some(delete::<Unversioned> as _);
        capsule(owner, Unversioned { tensor, context, deleter }, numbers)
    }
}

trait Managed {
    /// The name of its capsule, until a consumer takes it over and changes that.
    const NAME: &CStr;
}

impl Managed for Versioned {
    const NAME: &CStr = VERSIONED;
}

impl Managed for Unversioned {
    const NAME: &CStr = UNVERSIONED;
}

fn capsule<'py, M: Managed>(
    owner: &Bound<'py, PyAny>,
    managed: M,
    numbers: Vec<i64>,
) -> PyResult<Bound<'py, PyAny>> {
    let exported =
        Exported { managed, _shape_and_strides: numbers, _owner: owner.clone().unbind() };
    let exported = Box::into_raw(Box::new(exported));
    // SAFETY: the name is static. The box is freed once: here, by the destructor, or by a consumer.
    unsafe {
        let capsule = ffi::PyCapsule_New(exported.cast(), M::NAME.as_ptr(), Some(destroy::<M>));
        Bound::from_owned_ptr_or_err(owner.py(), capsule)
            .inspect_err(|_| drop(Box::from_raw(exported)))
    }
}

/// A consumer calls this on any thread, with or without the GIL.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: the pointer came from the box in `capsule`, and is deleted once.
    let exported = unsafe { Box::from_raw(managed.cast::<Exported<M>>()) };
    // Without the GIL the owner would be freed only at some later call, and keep its sender's memory.
    Python::try_attach(|_| drop(exported));
}

unsafe extern "C" fn destroy<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its name was taken over by nobody, and so owns its pointer.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}
