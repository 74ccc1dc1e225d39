//! The settings that an address gives, and a session with them.

use std::io::{self, BufRead, IoSlice, Write};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection};

use super::verifier::Verifier;
use crate::address::Address;
use crate::error::{Error, Result};
use crate::transport::remote::key_file::KeyFile;

/// The certificates to trust, which are those of `?ca` or else the system's, and the client's own.
#[derive(Clone)]
pub struct Trust(Arc<ClientConfig>);

pub struct Session(Box<ClientConnection>);

fn certificates(file: &KeyFile) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(file.text.as_bytes()).flatten().collect()
}

impl Trust {
    pub fn of(address: &Address) -> Result<Self> {
        let trusted = match KeyFile::read(address, "ca")? {
            Some(file) => certificates(&file),
            None => rustls_native_certs::load_native_certs().certs,
        };
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = Verifier::new(trusted, Arc::clone(&provider)).ok_or_else(|| {
            Error::invalid_address("there is no certificate to trust")
                .remedy("give a PEM file as ?ca=PATH")
        })?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::invalid_address(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match (KeyFile::read(address, "cert")?, KeyFile::read(address, "key")?) {
            (None, None) => builder.with_no_client_auth(),
            (None, Some(_)) => return Err(Error::invalid_address("?key needs ?cert=PATH too")),
            (Some(cert), key) => {
                let (chain, key) = (certificates(&cert), key.as_ref().unwrap_or(&cert));
                if chain.is_empty() {
                    return Err(cert.fault("has no certificate in PEM form"));
                }
                let secret = PrivateKeyDer::from_pem_slice(key.text.as_bytes()).map_err(|_| {
                    key.fault("has no unencrypted private key in PEM form")
                        .remedy("give the certificate's key as ?key=PATH")
                })?;
                let mismatch = |error| key.fault(format!("does not go with ?cert: {error}"));
                builder.with_client_auth_cert(chain, secret).map_err(mismatch)?
            }
        };
        Ok(Self(config.into()))
    }

    pub fn connect(&self, host: &str) -> io::Result<Session> {
        let name = ServerName::try_from(host.to_owned()).map_err(tls_error)?;
        let mut connection = ClientConnection::new(self.0.clone(), name).map_err(tls_error)?;
        connection.set_buffer_limit(None);
        Ok(Session(connection.into()))
    }
}

/// The kind `InvalidData` marks a failure that another attempt would meet again.
fn tls_error(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("TLS failed: {cause}"))
}

impl Session {
    pub fn is_ready(&self) -> bool {
        !self.0.is_handshaking()
    }

    /// Appends the records for `plain`, after any that the handshake has to send. During the
    /// handshake, `plain` is kept for a later call.
    pub fn encrypt(&mut self, plain: &[IoSlice<'_>], records: &mut Vec<u8>) {
        // With no buffer limit it takes everything, and writing to a vector cannot fail.
        let _ = self.0.writer().write_vectored(plain);
        while self.0.wants_write() && self.0.write_tls(records).is_ok() {}
    }

    /// Takes in all of `records`, and appends the text of those that are whole to `plain`.
    pub fn decrypt(&mut self, mut records: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
        while !records.is_empty() && self.0.read_tls(&mut records)? > 0 {
            self.0.process_new_packets().map_err(tls_error)?;
            let mut reader = self.0.reader();
            while let Ok(bytes @ [_, ..]) = reader.fill_buf() {
                let len = bytes.len();
                plain.extend_from_slice(bytes);
                reader.consume(len);
            }
        }
        Ok(())
    }
}
