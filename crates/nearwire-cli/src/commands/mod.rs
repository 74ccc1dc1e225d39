//! The subcommands, each with its arguments.

pub mod bench;
pub mod bridge;
pub mod broker;
pub mod call;
pub mod ls;
pub mod record;
pub mod recv;
pub mod replay;
pub mod reply;
pub mod send;
pub mod serve;
mod server_signals;
pub mod topic;
pub mod work;
