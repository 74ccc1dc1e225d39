//! The options in a NATS client's CONNECT.

use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

/// An option is `None` if the client has left it out.
#[derive(Default)]
pub struct Connect {
    pub verbose: Option<bool>,
    pub pedantic: Option<bool>,
    pub echo: Option<bool>,
    pub headers: Option<bool>,
    pub no_responders: Option<bool>,
    pub protocol: Option<i64>,
    pub auth_token: Option<String>,
    pub user: Option<String>,
    pub pass: Option<String>,
}

impl Connect {
    /// Reads the JSON as leniently as nats-server does: names match in any case, the last of two
    /// counts, and text need not be UTF-8.
    pub fn parse(json: &[u8]) -> Option<Self> {
        serde_json::from_str(&String::from_utf8_lossy(json)).ok()
    }
}

impl<'de> Deserialize<'de> for Connect {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Connect {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            match &*name.to_ascii_lowercase() {
                "verbose" => self.verbose = map.next_value()?,
                "pedantic" => self.pedantic = map.next_value()?,
                "echo" => self.echo = map.next_value()?,
                "headers" => self.headers = map.next_value()?,
                "no_responders" => self.no_responders = map.next_value()?,
                "protocol" => self.protocol = map.next_value()?,
                "auth_token" => self.auth_token = map.next_value()?,
                "user" => self.user = map.next_value()?,
                "pass" => self.pass = map.next_value()?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}
