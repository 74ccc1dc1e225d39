//! Who sent a message.

use pyo3::prelude::*;

/// The sender of a message. Two are equal if they are the same sending end.
#[pyclass(frozen, eq, hash, module = "nearwire")]
#[derive(PartialEq, Hash)]
pub struct Peer(pub nearwire::Peer);

#[pymethods]
impl Peer {
    /// A number that tells this sender from the receiver's others.
    #[getter]
    fn id(&self) -> u64 {
        self.0.id()
    }

    /// The process that opened the sender, where the kernel vouches for that.
    #[getter]
    fn pid(&self) -> Option<u32> {
        self.0.pid()
    }

    fn __repr__(&self) -> String {
        let process = self.0.pid().map(|pid| format!(" in process {pid}")).unwrap_or_default();
        format!("<nearwire.Peer {:016x}{process}>", self.0.id())
    }
}
