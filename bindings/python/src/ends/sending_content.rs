//! The calls that send parts, arrays, objects and tables, on each end that sends.

use pyo3::prelude::*;

use super::client::Client;
use super::sending::{Publisher, Sender};
use crate::handle::timeout::{Deadline, seconds};
use crate::messages::content::Content;
use crate::messages::message::Message;
use crate::messages::parts::Packed;

macro_rules! sends_content {
    ($end:ident) => {
        impl $end {
            fn put_content(
                &self,
                content: Content<'_, '_>,
                tag: u8,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                let (py, deadline) = (content.py(), Deadline::after(seconds(timeout)?));
                let lend = |size| self.0.wait(py, deadline.left(), |end, _| end.loan(size));
                match content.pack(lend)? {
                    Packed::Short(bytes) => self.put(&bytes, tag, timeout),
                    Packed::Lent(loan) => self.put_loan(py, &loan, tag, deadline.left()),
                }
            }
        }

        #[pymethods]
        impl $end {
            /// Sends several buffers as one message, for `Message.parts`.
            #[pyo3(signature = (parts, *, tag=0, timeout=None))]
            fn send_parts(
                &self,
                parts: &Bound<'_, PyAny>,
                tag: u8,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                self.put_content(Content::Parts(parts), tag, timeout)
            }

            /// Sends a NumPy array, or any tensor on the CPU, with its shape and type. It is copied once.
            #[pyo3(signature = (array, *, tag=0, timeout=None))]
            fn send_array(
                &self,
                array: &Bound<'_, PyAny>,
                tag: u8,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                self.put_content(Content::Array(array), tag, timeout)
            }

            /// Sends arrays by name, for `Message.arrays`. `meta` is anything that JSON can hold.
            #[pyo3(signature = (arrays, meta=None, *, tag=0, timeout=None))]
            fn send_arrays(
                &self,
                arrays: &Bound<'_, PyAny>,
                meta: Option<&Bound<'_, PyAny>>,
                tag: u8,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                self.put_content(Content::Arrays(arrays, meta), tag, timeout)
            }

            /// Sends anything that pickles, for `recv_object`. Arrays in it are copied once.
            #[pyo3(signature = (value, *, tag=0, timeout=None))]
            fn send_object(
                &self,
                value: &Bound<'_, PyAny>,
                tag: u8,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                self.put_content(Content::Object(value), tag, timeout)
            }

            /// Sends a table from pandas, Polars, pyarrow or the like, for `Message.table`.
            #[pyo3(signature = (table, *, tag=0, timeout=None))]
            fn send_table(
                &self,
                table: &Bound<'_, PyAny>,
                tag: u8,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                self.put_content(Content::Table(table), tag, timeout)
            }

            /// Makes the message that `nearwire.aio` then sends.
            fn _pack<'py>(
                &self,
                kind: &str,
                value: &Bound<'py, PyAny>,
                meta: Option<&Bound<'py, PyAny>>,
            ) -> PyResult<Packed<'py>> {
                Content::named(kind, value, meta)?.pack(|size| self.lend(value.py(), size))
            }
        }
    };
}

sends_content!(Sender);
sends_content!(Publisher);

impl Client {
    fn call_with(&self, content: Content<'_, '_>, timeout: Option<f64>) -> PyResult<Message> {
        let (py, deadline) = (content.py(), Deadline::after(seconds(timeout)?));
        match content.pack(|size| self.lend(py, size, deadline.left()))? {
            Packed::Short(bytes) => self.call(&bytes, timeout),
            Packed::Lent(loan) => self.call_with_loan(py, &loan, deadline.left()),
        }
    }
}

#[pymethods]
impl Client {
    /// Like `call`, with several buffers.
    #[pyo3(signature = (parts, timeout=None))]
    fn call_parts(&self, parts: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Message> {
        self.call_with(Content::Parts(parts), timeout)
    }

    /// Like `call`, with a copy of an array or a tensor.
    #[pyo3(signature = (array, timeout=None))]
    fn call_array(&self, array: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Message> {
        self.call_with(Content::Array(array), timeout)
    }

    /// Like `call`, with arrays by name and their metadata.
    #[pyo3(signature = (arrays, meta=None, timeout=None))]
    fn call_arrays(
        &self,
        arrays: &Bound<'_, PyAny>,
        meta: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Message> {
        self.call_with(Content::Arrays(arrays, meta), timeout)
    }

    /// Like `call`, with anything that pickles. The reply's `object` unpickles an answer in kind.
    #[pyo3(signature = (value, timeout=None))]
    fn call_object(&self, value: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Message> {
        self.call_with(Content::Object(value), timeout)
    }

    /// Like `call`, with a table.
    #[pyo3(signature = (table, timeout=None))]
    fn call_table(&self, table: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Message> {
        self.call_with(Content::Table(table), timeout)
    }

    /// Makes the request that `nearwire.aio` then sends.
    fn _pack<'py>(
        &self,
        kind: &str,
        value: &Bound<'py, PyAny>,
        meta: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Packed<'py>> {
        Content::named(kind, value, meta)?.pack(|size| self.lend(value.py(), size, None))
    }
}
