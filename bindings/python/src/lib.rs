//! The native half of the Python package `nearwire`. `python/nearwire/_native.pyi` has its types.

// The first two fire in PyO3's expansions, when those are inside a macro of this crate. The third
// does not know that a Python method cannot take `self` by value.
#![allow(unexpected_cfgs, unsafe_op_in_unsafe_fn, clippy::wrong_self_convention)]

mod array;
mod buffer;
mod catching;
mod client;
mod end;
mod error;
mod exit;
mod handle;
mod helpers;
mod link;
mod loan;
mod loops;
mod message;
mod open;
mod outcome;
mod rebinding;
mod received;
mod request;
mod signals;
mod sinks;
mod sources;
mod threads;
mod traceback;
mod unsettled;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::catching::_count_error;
    #[pymodule_export]
    use crate::client::Client;
    #[pymodule_export]
    use crate::exit::{
        _end_thread, _finish_and_exit, _keep_jobs_at_exit, _set_interrupted, _settle_at_exit,
    };
    #[pymodule_export]
    use crate::loan::Loan;
    #[pymodule_export]
    use crate::loops::Loop;
    #[pymodule_export]
    use crate::message::Message;
    #[pymodule_export]
    use crate::open::{_try_connect, Token, channel, connect, listen, parent, spawn};
    #[pymodule_export]
    use crate::outcome::_is_failure;
    #[pymodule_export]
    use crate::request::Request;
    #[pymodule_export]
    use crate::sinks::{Alarm, Publisher, Sender};
    #[pymodule_export]
    use crate::sources::{Listener, Receiver, Server, Subscriber};
    #[pymodule_export]
    use crate::unsettled::{_has_unsettled, _objects_of};

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const _FIRST_LOOK: f64 = crate::unsettled::FIRST_LOOK.as_secs_f64();
    #[pymodule_export]
    const _INTERRUPTED_LINGER: f64 = crate::handle::INTERRUPTED_LINGER.as_secs_f64();
    #[pymodule_export]
    const _LONGEST_LOOK: f64 = crate::unsettled::LONGEST_LOOK.as_secs_f64();

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::exit::install(module.py());
        crate::traceback::prepare(module.py())
    }
}
