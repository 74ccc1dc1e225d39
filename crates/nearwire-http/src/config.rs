//! What to serve, where, and within which limits.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::header::VARY;
use http::{HeaderName, HeaderValue};
use nearwire_net::{Certificate, context};
use nearwire_proactor::Backend;

/// A server's settings. By default it serves the current directory on `127.0.0.1:8080`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where to accept connections.
    pub listen: Vec<Listen>,
    /// The sites. A request for a name that none has goes to the first with no names, or else to
    /// the first.
    pub hosts: Vec<Host>,
    /// With 0, one for each core.
    pub threads: usize,
    /// The proactor's back end.
    pub io: Backend,
    /// Where a line goes for each request.
    pub access_log: AccessLog,
    /// What clients may use.
    pub limits: Limits,
    /// What is kept of files between requests.
    pub cache: Cache,
    /// Media types by lower-case extension, before the built-in ones.
    pub(crate) types: BTreeMap<String, HeaderValue>,
}

/// One listener.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listen {
    /// `HOST:PORT`.
    pub address: String,
    /// Whether it speaks TLS, with the hosts' certificates.
    pub tls: bool,
    /// Whether it sends all but `/.well-known/` to the first listener with TLS.
    pub redirect_to_https: bool,
    /// Nobody asked for it, so sockets from systemd take its place.
    pub(crate) is_default: bool,
}

/// One site.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Host {
    /// Such as `example.com` and `*.example.com`.
    pub names: Vec<String>,
    /// The directory to serve. It is looked up anew for each request, so it may be replaced.
    pub root: PathBuf,
    /// The files that stand for their directory, best first.
    pub index: Vec<String>,
    /// Whether a directory with none of those is listed.
    pub listing: bool,
    /// Whether `NAME.br` or `NAME.gz` is sent for `NAME` to clients that take it.
    pub precompressed: bool,
    /// A file under the root that answers for missing pages, as a single-page application needs.
    pub fallback: Option<String>,
    /// A file under the root that is the body of a 404.
    pub not_found: Option<String>,
    /// For every response.
    pub headers: Headers,
    /// For files whose paths start so. Later ones replace earlier ones.
    pub paths: Vec<(String, Headers)>,
    pub(crate) certificate: Option<Certificate>,
    /// The files of its private keys, which must not be served. One that a later `load_certificate`
    /// has replaced stays listed.
    pub(crate) keys: Vec<PathBuf>,
}

/// Where the access log goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AccessLog {
    /// Nowhere.
    Off,
    /// To standard output.
    Stdout,
    /// To the end of this file.
    File(PathBuf),
}

/// What clients may use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Further connections get 503.
    pub connections: usize,
    /// The bytes of a request's line and headers. More get 431.
    pub header_size: usize,
    /// For those to arrive. Later ones get 408.
    pub header_timeout: Duration,
    /// Between requests.
    pub idle_timeout: Duration,
    /// For a client to take any more of its response.
    pub send_timeout: Duration,
    /// For responses to finish after a stop.
    pub stop_timeout: Duration,
}

/// What is kept of files between requests. The bounds are for all threads together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cache {
    /// Whether anything is.
    pub enabled: bool,
    /// For the contents of all files. A busy file of up to a quarter of this gets a snapshot.
    pub memory: usize,
    /// A larger file is kept open, and is read for each response until it has a snapshot.
    pub largest_file: usize,
    /// For those files and their snapshots.
    pub descriptors: usize,
}

/// Response headers. One replaces the server's own of its name, but `Vary` adds to it.
#[derive(Clone, Debug, Default)]
pub struct Headers(Vec<(HeaderName, HeaderValue)>);

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: vec![Listen { is_default: true, ..Listen::new("127.0.0.1:8080") }],
            hosts: vec![Host::new(".")],
            threads: 0,
            io: Backend::Auto,
            access_log: AccessLog::Stdout,
            limits: Limits {
                connections: 65_536,
                header_size: 32 << 10,
                header_timeout: Duration::from_secs(10),
                idle_timeout: Duration::from_secs(75),
                send_timeout: Duration::from_secs(60),
                stop_timeout: Duration::from_secs(30),
            },
            cache: Cache {
                enabled: true,
                memory: 64 << 20,
                largest_file: 64 << 10,
                descriptors: 1024,
            },
            types: BTreeMap::new(),
        }
    }
}

impl Listen {
    /// A listener without TLS.
    pub fn new(address: impl Into<String>) -> Self {
        Self { address: address.into(), tls: false, redirect_to_https: false, is_default: false }
    }
}

impl Host {
    /// A site for any name.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            names: Vec::new(),
            root: root.into(),
            index: vec!["index.html".into(), "index.htm".into()],
            listing: false,
            precompressed: true,
            fallback: None,
            not_found: None,
            headers: Headers::default(),
            paths: Vec::new(),
            certificate: None,
            keys: Vec::new(),
        }
    }

    /// Reads its certificate chain and key from PEM files. A key under a root is not served.
    pub fn load_certificate(&mut self, chain: &Path, key: &Path) -> io::Result<()> {
        self.certificate = Some(Certificate::load(chain, key)?);
        self.keys.push(std::path::absolute(key)?);
        Ok(())
    }

    pub(crate) fn check_root(&self) -> io::Result<()> {
        // Looking up `.` inside the root also fails if that is a file, or may not be entered.
        let found = self.root.join(".").metadata();
        found.map(drop).map_err(context(format!("cannot serve {:?}", self.root)))
    }
}

impl Headers {
    /// Adds `others`, in the place of any with their names.
    pub fn replace(&mut self, others: &Self) {
        others.apply(&mut self.0);
    }

    pub(crate) fn apply(&self, to: &mut Vec<(HeaderName, HeaderValue)>) {
        to.retain(|(own, _)| own == VARY || self.0.iter().all(|(name, _)| name != own));
        to.extend_from_slice(&self.0);
    }

    /// Adds one, or says why it cannot be sent.
    pub fn add(&mut self, name: &str, value: &str) -> Result<(), String> {
        const OWN: [&str; 9] = [
            "connection",
            "content-length",
            "content-range",
            "date",
            "keep-alive",
            "proxy-connection",
            "te",
            "transfer-encoding",
            "upgrade",
        ];
        let parsed = HeaderName::try_from(name.trim());
        let name = parsed.map_err(|_| format!("{name:?} is not a header's name"))?;
        if OWN.contains(&name.as_str()) {
            return Err(format!("only the server can set {name}"));
        }
        self.0.push((name, header_value(value)?));
        Ok(())
    }
}

pub(crate) fn header_value(text: &str) -> Result<HeaderValue, String> {
    HeaderValue::try_from(text.trim())
        .map_err(|_| format!("{text:?} cannot be a header, because it has a control character"))
}
