//! Stand-ins without values, for a build without TLS.

use std::io::{self, IoSlice};

use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone)]
pub enum Trust {}

pub enum Session {}

impl Trust {
    pub fn of(_: &Address) -> Result<Self> {
        let error = Error::new(ErrorKind::Unsupported, "this program was built without TLS");
        Err(error.remedy("turn on the tls feature of the nearwire crate"))
    }

    pub fn connect(&self, _: &str) -> io::Result<Session> {
        match *self {}
    }
}

impl Session {
    pub fn is_ready(&self) -> bool {
        match *self {}
    }

    pub fn encrypt(&mut self, _: &[IoSlice<'_>], _: &mut Vec<u8>) {
        match *self {}
    }

    pub fn decrypt(&mut self, _: &[u8], _: &mut Vec<u8>) -> io::Result<()> {
        match *self {}
    }
}
