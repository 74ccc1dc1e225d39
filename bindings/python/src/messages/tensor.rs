//! Arrays to and from any library that speaks DLPack, also with types that NumPy lacks.
#![allow(unsafe_code)]

use nearwire::ErrorKind;
use nearwire::array::Layout;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::private_bytes::{PrivateBytes, Received};
use crate::error;
use crate::interpreter::dlpack::{self, CPU, DataType, Device, Imported, OtherDevice};

/// DLPack's codes for the kinds that NumPy has, each with NumPy's letter and the sizes in bytes.
const NUMPY_KINDS: [(u8, char, &[u8]); 5] = [
    (0, 'i', &[1, 2, 4, 8]),
    (1, 'u', &[1, 2, 4, 8]),
    (2, 'f', &[2, 4, 8]),
    (5, 'c', &[8, 16]),
    (6, 'b', &[1]),
];

/// The types that NumPy lacks: DLPack's code, the size in bytes, and the name in an array's header.
const OTHER_TYPES: [(u8, u8, &str); 10] = [
    (4, 2, "bfloat16"),
    (5, 4, "complex32"),
    (7, 1, "float8_e3m4"),
    (8, 1, "float8_e4m3"),
    (9, 1, "float8_e4m3b11fnuz"),
    (10, 1, "float8_e4m3fn"),
    (11, 1, "float8_e4m3fnuz"),
    (12, 1, "float8_e5m2"),
    (13, 1, "float8_e5m2fnuz"),
    (14, 1, "float8_e8m0fnu"),
];

const BYTE_ORDER: char = if cfg!(target_endian = "little") { '<' } else { '>' };

/// Whether only a tensor can have the type with this name.
pub fn is_unknown_to_numpy(dtype: &str) -> bool {
    OTHER_TYPES.iter().any(|&(_, _, name)| name == dtype)
}

fn name_of(DataType { code, bits, lanes }: DataType) -> Option<String> {
    let size = (lanes == 1 && bits % 8 == 0).then_some(bits / 8)?;
    if let Some((_, _, name)) = OTHER_TYPES.iter().find(|other| (other.0, other.1) == (code, size))
    {
        return Some((*name).into());
    }
    let (_, letter, _) =
        NUMPY_KINDS.iter().find(|kind| kind.0 == code && kind.2.contains(&size))?;
    Some(format!("{}{letter}{size}", if size == 1 { '|' } else { BYTE_ORDER }))
}

fn type_of(layout: &Layout<'_>) -> Option<DataType> {
    let bits = u8::try_from(layout.item_size()).ok()?.checked_mul(8)?;
    let codes = NUMPY_KINDS.iter().map(|kind| kind.0).chain(OTHER_TYPES.map(|other| other.0));
    // The byte order of a single byte can be written in any way.
    let wanted = match bits {
        8 => layout.dtype().replacen(['<', '>'], "|", 1),
        _ => layout.dtype().into(),
    };
    let mut types = codes.map(|code| DataType { code, bits, lanes: 1 });
    types.find(|&dtype| name_of(dtype).is_some_and(|name| name == wanted))
}

/// Borrows an object's tensor, and gives the name of its type too.
pub fn import<'py>(object: &Bound<'py, PyAny>) -> PyResult<(Imported<'py>, String)> {
    let py = object.py();
    // PyTorch can negate a view by a flag, and leaves that flag out of what it exports.
    let resolved = object.getattr_opt(intern!(py, "resolve_neg"))?.map(|call| call.call0());
    let imported = dlpack::import(resolved.transpose()?.as_ref().unwrap_or(object))?;
    let tensor = imported.map_err(|OtherDevice(kind)| {
        let cause =
            format!("this tensor is on a GPU or another device (DLPack device type {kind})");
        let remedy = "move it to the CPU first, as with tensor.cpu()";
        error::new(py, ErrorKind::Unsupported, format!("{cause}\n  {remedy}"))
    })?;
    let Some(name) = name_of(tensor.dtype) else {
        let DataType { code, bits, lanes } = tensor.dtype;
        let dtype = format!("DLPack type {code} with {bits} bits and {lanes} lanes");
        return Err(PyTypeError::new_err(format!("a tensor of {dtype} cannot be sent")));
    };
    Ok((tensor, name))
}

/// A received array of a type that NumPy lacks, such as bfloat16. Pass it to `torch.from_dlpack`
/// or the like. Writing to it changes nothing for any other reader.
#[pyclass(frozen, module = "nearwire")]
pub struct Tensor {
    items: Py<PrivateBytes>,
    data_type: DataType,
    /// The name of the items' type.
    #[pyo3(get)]
    dtype: String,
    shape: Vec<usize>,
}

impl Tensor {
    /// The array whose `items` lie in a message.
    pub fn new(received: Received<'_, '_>, layout: &Layout<'_>, items: &[u8]) -> PyResult<Self> {
        let Some(data_type) = type_of(layout) else {
            let dtype: String = layout.dtype().chars().take(200).collect();
            let cause =
                format!("DLPack has no type for {dtype:?}; read the message's array instead");
            return Err(PyBufferError::new_err(cause));
        };
        let start = items.as_ptr().addr() - received.message.as_ptr().addr();
        let items = PrivateBytes::of(received, start..start + items.len())?.unbind();
        Ok(Self { items, data_type, dtype: layout.dtype().into(), shape: layout.shape().into() })
    }
}

#[pymethods]
impl Tensor {
    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    pub fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<Device>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if stream.is_some_and(|stream| stream != -1) || dl_device.is_some_and(|to| to != CPU) {
            return Err(PyBufferError::new_err(
                "a received tensor is on the CPU, and has no stream",
            ));
        }
        let items = match copy {
            Some(true) => self.items.get().copy(py)?,
            _ => self.items.bind(py).clone(),
        };
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        // SAFETY: the header's type and shape were checked against the length of these bytes.
        unsafe {
            dlpack::export(&items, items.get().bytes(), self.data_type, &self.shape, is_versioned)
        }
    }

    fn __dlpack_device__(&self) -> Device {
        CPU
    }

    fn __repr__(&self) -> String {
        format!("<nearwire.Tensor of {:?} {}>", self.shape, self.dtype)
    }
}
