//! The native half of the Python package `nearwire`. `python/nearwire/_native.pyi` has its types.
//!
//! Each module imports only from those below it in this list.
//!
//! | Module | Holds |
//! | --- | --- |
//! | `executor` | The native parts of the process pool |
//! | `ends`, `info` | The classes of the ends, streams and wait sets; names, schemes and addresses |
//! | `messages` | The classes of what the ends carry: messages, requests and loans, and the data in them |
//! | `jobs` | Decides when a job or a request that the program did not settle is done or failed |
//! | `handle` | Lets Python threads share one of the library's ends, and closes it |
//! | `exit`, `outcome` | Find out whether a block, a thread or the program ended well |
//! | `signals`, `error` | Run signal handlers during a wait; raise the library's errors |
//! | `interpreter` | CPython's buffers, frames and threads, and DLPack |

// The first two fire in PyO3's expansions, when those are inside a macro of this crate. The third
// does not know that a Python method cannot take `self` by value.
#![allow(unexpected_cfgs, unsafe_op_in_unsafe_fn, clippy::wrong_self_convention)]

mod ends;
mod error;
mod executor;
mod exit;
mod handle;
mod info;
mod interpreter;
mod jobs;
mod messages;
mod outcome;
mod signals;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::ends::{
        alarm::Alarm,
        client::Client,
        iterator::Loop,
        pairs::{
            _child_connection, _parent_connection, _try_connect, Listener, channel, connect,
            listen, parent, spawn,
        },
        receiving::{Receiver, Server, Subscriber},
        sending::{Publisher, Sender},
        stream::{Reader, Writer},
        token::Token,
        wait_set::WaitSet,
    };
    #[pymodule_export]
    use crate::error::_count_error;
    #[pymodule_export]
    use crate::executor::{
        board::Board,
        shortcut::Shortcut,
        values::{_count_immutable, _pickle_plain, _writable_parts},
        wakeup::Wakeup,
    };
    #[pymodule_export]
    use crate::exit::{
        _end_thread, _finish_and_exit, _keep_jobs_at_exit, _note_changed_class, _sees_exit_status,
        _set_failed,
    };
    #[pymodule_export]
    use crate::info::{_capabilities, _names, _parse_address, _schemes, _with_option};
    #[pymodule_export]
    use crate::jobs::copied::FailureWatch;
    #[pymodule_export]
    use crate::jobs::unsettled::{_has_unsettled, _objects_of};
    #[pymodule_export]
    use crate::messages::{
        batch::Batch, loan::Loan, message::Message, peer::Peer, request::Request, tensor::Tensor,
    };
    #[pymodule_export]
    use crate::outcome::_is_failure;

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const _FIRST_CHECK: f64 = crate::jobs::unsettled::FIRST_CHECK.as_secs_f64();
    #[pymodule_export]
    const _INTERRUPTED_LINGER: f64 = crate::handle::shared::INTERRUPTED_LINGER.as_secs_f64();
    #[pymodule_export]
    const _LONGEST_CHECK: f64 = crate::jobs::unsettled::LONGEST_CHECK.as_secs_f64();

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::exit::install(module.py());
        nearwire::embed::keep_pool_files();
        crate::interpreter::native_stack::prepare(module.py())
    }
}
