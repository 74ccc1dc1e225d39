//! The native half of the Python package `nearwire`. `python/nearwire/_native.pyi` has its types.

// The first two fire in PyO3's expansions, when those are inside a macro of this crate. The third
// does not know that a Python method cannot take `self` by value.
#![allow(unexpected_cfgs, unsafe_op_in_unsafe_fn, clippy::wrong_self_convention)]

mod array;
mod buffer;
mod client;
mod end;
mod error;
mod handle;
mod loan;
mod message;
mod open;
mod sinks;
mod sources;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::client::Client;
    #[pymodule_export]
    use crate::loan::Loan;
    #[pymodule_export]
    use crate::message::{Message, Request};
    #[pymodule_export]
    use crate::open::{_try_connect, Token, channel, connect, listen, parent, spawn};
    #[pymodule_export]
    use crate::sinks::{Alarm, Publisher, Sender};
    #[pymodule_export]
    use crate::sources::{Listener, Receiver, Server, Subscriber};

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
