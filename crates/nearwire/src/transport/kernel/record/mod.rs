//! Mechanisms that keep records apart: one message is one record, or with `?chunk`, several.

pub mod io;
pub mod reader;
pub mod socket;
pub mod writer;
