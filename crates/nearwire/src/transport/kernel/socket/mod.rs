//! A socket that carries messages. [`io`] has the type, and the other files add to it.

mod abort;
mod close;
pub mod io;
pub mod kind;
mod receiver_gone;
pub mod silence;
