//! The schemes that the kernel carries: pipes, sockets and message queues.
//!
//! Imports point down this list:
//!
//! | Module | Holds |
//! | --- | --- |
//! | [`schemes`] | How each scheme makes, names and opens its objects |
//! | [`listener`], [`fan_in`] | Accepting connections, and the receiver that reads one or many |
//! | [`stream`], [`record`] | Senders and readers of messages, on bytes and on records |
//! | [`socket`], [`pipe`] | The calls on one object, and how its ends close and abort |
//! | the rest | What these share |

pub mod access;
pub mod fan_in;
pub mod listener;
pub mod name;
pub mod pipe;
pub mod reader;
pub mod receiver_gone;
pub mod record;
pub mod reserve;
pub mod schemes;
pub mod socket;
pub mod stream;
pub mod writers;
