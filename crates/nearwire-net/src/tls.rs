//! Certificates, and the choice among them.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, kx_group};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::settings::read_text;

/// A certificate chain with its private key.
#[derive(Clone, Debug)]
pub struct Certificate(Arc<CertifiedKey>);

impl Certificate {
    /// Reads both from PEM files, which may be the same one.
    pub fn load(chain: &Path, key: &Path) -> io::Result<Self> {
        let invalid = |text: String| io::Error::new(io::ErrorKind::InvalidData, text);
        let certificates = CertificateDer::pem_slice_iter(read_text(chain)?.as_bytes())
            .collect::<Result<Vec<_>, _>>()
            .ok()
            .filter(|all| !all.is_empty())
            .ok_or_else(|| invalid(format!("{chain:?} is not a certificate chain in PEM form")))?;
        let secret = PrivateKeyDer::from_pem_slice(read_text(key)?.as_bytes())
            .map_err(|_| invalid(format!("{key:?} has no unencrypted private key in PEM form")))?;
        let both = CertifiedKey::from_der(certificates, secret, &aws_lc_rs::default_provider());
        let mismatch = |error| invalid(format!("{key:?} cannot be used with {chain:?}: {error}"));
        Ok(Self(Arc::new(both.map_err(mismatch)?)))
    }
}

/// Whether a host's name is `pattern`, or ends in what follows the star of `*.example.com`.
pub fn matches_name(pattern: &str, name: &[u8]) -> bool {
    match pattern.as_bytes() {
        [b'*', end @ ..] if name.len() > end.len() => {
            name[name.len() - end.len()..].eq_ignore_ascii_case(end)
        }
        whole => name.eq_ignore_ascii_case(whole),
    }
}

/// The server's side of TLS 1.2 and 1.3.
#[derive(Clone)]
pub struct Tls(pub(crate) Arc<ServerConfig>);

impl Tls {
    /// A client gets the first certificate whose pattern [matches](matches_name) the name that it
    /// asks for, or else `default`. `protocols` are offered by ALPN, best first.
    pub fn new(
        named: Vec<(String, Certificate)>,
        default: Certificate,
        protocols: &[&str],
    ) -> io::Result<Self> {
        // P-384 is left out. If it were offered, rustls would ask most clients to switch to it,
        // which costs a round trip.
        let kx_groups = vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1];
        let provider = CryptoProvider { kx_groups, ..aws_lc_rs::default_provider() };
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(Resolver { named, default }));
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
        config.ticketer = aws_lc_rs::Ticketer::new().map_err(io::Error::other)?;
        Ok(Self(Arc::new(config)))
    }
}

#[derive(Debug)]
struct Resolver {
    named: Vec<(String, Certificate)>,
    default: Certificate,
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().unwrap_or_default().as_bytes();
        let named = self.named.iter().find(|(pattern, _)| matches_name(pattern, name));
        Some(named.map_or(&self.default, |(_, certificate)| certificate).0.clone())
    }
}
