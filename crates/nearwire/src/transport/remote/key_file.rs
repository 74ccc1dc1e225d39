//! A file of keys or certificates that an option of an address names.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;

use super::servers::decode;
use crate::address::Address;
use crate::error::{Error, Result};

/// Many times the size of a system's whole bundle of certificates.
const LARGEST: u64 = 16 << 20;

pub struct KeyFile {
    /// The option and the path, for errors. Those never quote the text, which may be secret.
    name: String,
    pub text: String,
}

impl KeyFile {
    /// `None` if the address does not have the option.
    pub fn read(address: &Address, option: &str) -> Result<Option<Self>> {
        let Some(path) = address.option(option).map(decode) else { return Ok(None) };
        let name = format!("{path:?} of ?{option}");
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(LARGEST + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::invalid_address(format!("cannot read {name}: {error}")))?;
        if bytes.len() as u64 > LARGEST {
            return Err(Error::invalid_address(format!("{name} is larger than 16 MiB")));
        }
        // The comments between keys may be in any encoding.
        let text = nearwire_wire::text::decode(&bytes).unwrap_or_else(|it| it.lossy);
        Ok(Some(Self { name, text }))
    }

    /// `what` is the rest of a sentence about the file.
    pub fn fault(&self, what: impl Display) -> Error {
        Error::invalid_address(format!("{} {what}", self.name))
    }
}
