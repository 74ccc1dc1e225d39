//! What messages and requests share: each is a read-only buffer that keeps its memory alive.

/// Makes a class act as the bytes of its field `received`.
macro_rules! acts_as_bytes {
    ($class:ident) => {
        #[pymethods]
        impl $class {
            /// The number of the end that it came from while it is unsettled, and otherwise 0.
            #[getter]
            fn _unsettled_source(&self) -> u64 {
                self.unsettled.source()
            }

            fn __len__(&self) -> usize {
                self.received.len()
            }

            fn __bytes__<'py>(
                &self,
                py: Python<'py>,
            ) -> PyResult<Bound<'py, pyo3::types::PyBytes>> {
                $crate::interpreter::buffer::to_bytes(py, &self.received)
            }

            fn __getitem__<'py>(
                this: &Bound<'py, Self>,
                index: &Bound<'py, PyAny>,
            ) -> PyResult<Bound<'py, PyAny>> {
                $crate::interpreter::threads::allow_exit();
                let item = pyo3::types::PyMemoryView::from(this)?.get_item(index)?;
                if index.is_instance_of::<pyo3::types::PySlice>() {
                    item.call_method0("tobytes")
                } else {
                    Ok(item)
                }
            }

            fn __contains__(&self, part: &Bound<'_, PyAny>) -> PyResult<bool> {
                $crate::interpreter::buffer::to_bytes(part.py(), &self.received)?.contains(part)
            }

            fn __eq__(&self, other: &Bound<'_, PyAny>) -> bool {
                let is_same = |other: &[u8]| Ok(self.received[..] == *other);
                $crate::interpreter::buffer::with_bytes(other, is_same).unwrap_or(false)
            }

            fn __repr__(&self) -> String {
                let len = self.received.len();
                let start = self.received[..len.min(32)].escape_ascii();
                let more = if len > 32 { "..." } else { "" };
                format!("<nearwire.{} of {len} bytes: b'{start}'{more}>", stringify!($class))
            }

            unsafe fn __getbuffer__(
                this: Bound<'_, Self>,
                view: *mut pyo3::ffi::Py_buffer,
                flags: std::ffi::c_int,
            ) -> PyResult<()> {
                let bytes = std::ptr::NonNull::from(&this.get().received[..]);
                // SAFETY: the field is neither changed nor dropped before the object is.
                unsafe { $crate::interpreter::buffer::export(&this, bytes, false, view, flags) }
            }
        }
    };
}
pub(crate) use acts_as_bytes;
