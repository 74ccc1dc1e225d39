//! How calls wait.
//!
//! A blocking call has a [`deadline`], which its caller can cut short with [`interrupt`]. It may
//! [`spin`] first, and then sleeps in [`poller`], or pauses between attempts in [`retry`].
//! With [`early_wake`], a sleep ends just before a message is due.
//! [`absence`] limits the wait for a peer to come, and [`linger`] the wait in a close.
//!
//! To be waited for from outside, an end is [`watched`]. It names what to sleep on in a [`wakeup`],
//! which goes into a wait [`set`], or into one [`descriptor`] for another event loop.

pub mod absence;
pub mod deadline;
pub mod descriptor;
pub mod early_wake;
pub mod interrupt;
pub mod linger;
pub mod poller;
pub mod retry;
pub mod set;
pub mod spin;
pub mod wakeup;
pub mod watched;
pub mod write_retry;
