//! The client's side of TLS, without any I/O. Without the `tls` feature, the types have no values.

pub use self::imp::{Session, Trust};

#[cfg(feature = "tls")]
mod imp {
    use std::io::{self, BufRead, IoSlice, Write};
    use std::sync::Arc;

    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, ServerName};
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use crate::address::Address;
    use crate::error::{Error, ErrorKind, Result};
    use crate::transport::remote::servers::decode;

    /// The certificate authorities to trust: those of `?ca`, or else the system's.
    #[derive(Clone)]
    pub struct Trust(Arc<ClientConfig>);

    pub struct Session(Box<ClientConnection>);

    impl Trust {
        pub fn of(address: &Address) -> Result<Self> {
            let invalid = |cause| Error::new(ErrorKind::InvalidAddress, cause);
            let certificates = match address.option("ca").map(decode) {
                Some(path) => {
                    let bytes = std::fs::read(&path)
                        .map_err(|error| invalid(format!("cannot read {path:?}: {error}")))?;
                    // The comments between certificates may be in any encoding.
                    let text = nearwire_wire::text::decode(&bytes).unwrap_or_else(|it| it.lossy);
                    CertificateDer::pem_slice_iter(text.as_bytes()).flatten().collect()
                }
                None => rustls_native_certs::load_native_certs().certs,
            };
            let mut roots = RootCertStore::empty();
            let (added, _) = roots.add_parsable_certificates(certificates);
            if added == 0 {
                return Err(invalid("there is no certificate to trust".into())
                    .remedy("give a PEM file as ?ca=PATH"));
            }
            let provider = rustls::crypto::aws_lc_rs::default_provider();
            let builder = ClientConfig::builder_with_provider(provider.into())
                .with_safe_default_protocol_versions()
                .map_err(|error| invalid(error.to_string()))?;
            Ok(Self(builder.with_root_certificates(roots).with_no_client_auth().into()))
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
}

#[cfg(not(feature = "tls"))]
mod imp {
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
}
