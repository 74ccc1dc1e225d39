//! Who a client is, and whom it trusts.

use std::path::Path;

use serde_json::json;

use super::nkey::Signer;
use super::protocol::ServerInfo;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::remote::servers::{Credentials, decode};
use crate::transport::remote::tls::Trust;

pub struct Login {
    credentials: Option<Credentials>,
    signer: Option<Signer>,
    /// Set once the address or any server has asked for TLS. No later connection goes without it.
    pub trust: Option<Trust>,
    /// Whether the files were read for an earlier connection.
    is_stale: bool,
}

impl Login {
    pub fn new(address: &Address, credentials: Option<Credentials>) -> Result<Self> {
        let trust = address.options.tls.then(|| Trust::of(address)).transpose()?;
        Ok(Self { credentials, signer: Signer::of(address)?, trust, is_stale: false })
    }

    /// Reads the files again for a new connection, since keys and certificates are renewed while a
    /// program runs. What can no longer be read stays as it was.
    pub fn refresh(&mut self, address: &Address) {
        if !std::mem::replace(&mut self.is_stale, true) {
            return;
        }
        // A pipe can be read only once, and would block a second reader.
        let are_files = |options: &[&str]| {
            let mut paths = options.iter().filter_map(|option| address.option(option)).map(decode);
            paths.all(|path| Path::new(&path).is_file())
        };
        if are_files(&["creds", "nkey"]) {
            self.signer = Signer::of(address).ok().flatten().or(self.signer.take());
        }
        if are_files(&["ca", "cert", "key"]) {
            self.trust = self.trust.take().map(|old| Trust::of(address).unwrap_or(old));
        }
    }

    /// Decides whether TLS follows an INFO that came in plain text.
    pub fn agree_on_tls(&mut self, address: &Address, info: &ServerInfo) -> Result<()> {
        let denied = |cause| Error::new(ErrorKind::PermissionDenied, cause);
        if info.requires_certificate() && info.requires_tls() && address.option("cert").is_none() {
            return Err(denied("the server wants a certificate").remedy("add ?cert=PATH&key=PATH"));
        }
        if info.requires_tls() && self.trust.is_none() {
            self.trust = Some(Trust::of(address)?);
        }
        if self.trust.is_some() && !info.offers_tls() {
            let remedy = "set it up there, or drop ?tls, ?ca and ?cert";
            return Err(denied("the server does not offer TLS").remedy(remedy));
        }
        Ok(())
    }

    /// The CONNECT line that answers `info`, unless the server lacks something that this end needs.
    pub fn connect_line(&self, info: &ServerInfo) -> Result<String> {
        if !info.has_headers() {
            let error = Error::new(ErrorKind::Incompatible, "the server has no message headers");
            return Err(error.remedy("use nats-server 2.2 or later"));
        }
        let mut connect = json!({
            "verbose": false,
            "pedantic": false,
            "tls_required": self.trust.is_some(),
            "name": "nearwire",
            "lang": "rust",
            "version": env!("CARGO_PKG_VERSION"),
            "protocol": 1,
            "headers": true,
            "no_responders": true,
        });
        match self.credentials.clone() {
            Some(Credentials::Token(token)) => connect["auth_token"] = token.into(),
            Some(Credentials::Password(user, password)) => {
                connect["user"] = user.into();
                connect["pass"] = password.into();
            }
            None => {}
        }
        if let Some((signer, nonce)) = self.signer.as_ref().zip(info.nonce()) {
            // The same key signs JWTs, so a server must not get it to sign one.
            if nonce.starts_with('{') || nonce.contains('.') {
                let cause = "the server's nonce looks like a claim, and was not signed";
                return Err(Error::new(ErrorKind::PermissionDenied, cause));
            }
            signer.sign(nonce, &mut connect)?;
        }
        Ok(format!("CONNECT {connect}\r\n"))
    }
}
