//! From a request to its response: hosts, index files, fallbacks and redirects.

use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;
use std::sync::Arc;

use http::header::{ALLOW, CONTENT_TYPE, DATE, LOCATION, RETRY_AFTER, VARY};
use http::{HeaderValue, StatusCode};
use nearwire_net::matches_name;

use super::cache::{FileCache, Found};
use super::clock::Clock;
use super::file::{File, extension, text};
use super::{listing, reply};
use crate::access_log::Entry;
use crate::config::{AccessLog, Config, Host};
use crate::protocol::encoding;
use crate::protocol::request::Request;
use crate::protocol::responder::Responder;
use crate::protocol::response::{Piece, Response};
use crate::protocol::target::Target;

/// One thread's view of what is served.
pub struct Site {
    pub config: Arc<Config>,
    pub cache: FileCache,
    pub clock: Clock,
    /// Lines of the access log that the worker has yet to hand to its writer.
    pub lines: Vec<u8>,
}

/// What a response depends on in its connection.
#[derive(Clone, Copy, Default)]
pub struct Client {
    /// Known only if there is a log.
    pub address: Option<IpAddr>,
    /// The port of HTTPS, if it is to be sent there.
    pub redirect: Option<u16>,
    /// Whether it is over the limit on connections.
    pub refused: bool,
}

/// Answers one client's requests from a site.
pub struct SiteResponder<'a> {
    pub site: &'a mut Site,
    pub client: Client,
}

impl Responder for SiteResponder<'_> {
    fn respond(&mut self, request: &Request<'_>) -> Response {
        let Site { config, cache, clock, .. } = self.site;
        let target = Target::parse(request.target, request.authority);
        let host = choose(&config.hosts, target.as_ref().map_or(&[], |target| target.host));
        let mut lookup = Lookup { request, host, cache, clock, served: None };
        let mut response = match target {
            _ if self.client.refused => lookup.failure(StatusCode::SERVICE_UNAVAILABLE),
            _ if !["GET", "HEAD"].contains(&request.method) => {
                lookup.failure(StatusCode::METHOD_NOT_ALLOWED)
            }
            target => target
                .and_then(|target| lookup.route(&target, self.client.redirect))
                .unwrap_or_else(|status| lookup.failure(status)),
        };
        host.headers.apply(&mut response.headers);
        if let Some(path) = lookup.served.filter(|_| response.status.as_u16() < 400) {
            let rules = host.paths.iter().filter(|(prefix, _)| path.starts_with(prefix.as_bytes()));
            rules.for_each(|(_, headers)| headers.apply(&mut response.headers));
        }
        if request.method == "HEAD" {
            response.body.clear();
        }
        self.finish(response, || {
            let line = [request.method, request.target, request.version].join(" ").into();
            let header = |name| request.header(name).unwrap_or_default().into_owned();
            [line, header("referer"), header("user-agent")]
        })
    }

    fn reject(&mut self, status: StatusCode, line: &[u8]) -> Response {
        self.finish(Response::plain(status), || [line.into(), Vec::new(), Vec::new()])
    }

    fn log(&mut self, entry: Entry, sent: u64) {
        entry.finish(sent, &mut self.site.lines);
    }
}

impl Site {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            cache: FileCache::new(Arc::clone(&config)),
            config,
            clock: Clock::new(),
            lines: Vec::new(),
        }
    }
}

impl SiteResponder<'_> {
    fn finish(&self, mut response: Response, texts: impl FnOnce() -> [Vec<u8>; 3]) -> Response {
        let date = &self.site.clock.date;
        if self.site.config.access_log != AccessLog::Off {
            let (date, texts) = (date.to_str().unwrap_or_default(), texts());
            let texts = texts.each_ref().map(Vec::as_slice);
            response.entry = Some(Entry::new(self.client.address, date, response.status, texts));
        }
        response.with(DATE, date.clone())
    }
}

/// Picks the host for a name: an exact match, then the longest pattern, then the host without
/// names, then the first. `hosts` is not empty.
fn choose<'a>(hosts: &'a [Host], name: &[u8]) -> &'a Host {
    let fit = |host: &Host| {
        let matching = host.names.iter().filter(|pattern| matches_name(pattern, name));
        let best = matching.map(|pattern| (!pattern.starts_with('*'), pattern.len())).max();
        (best, host.names.is_empty())
    };
    hosts.iter().rev().max_by_key(|host| fit(host)).unwrap_or(&hosts[0])
}

struct Lookup<'a> {
    request: &'a Request<'a>,
    host: &'a Host,
    cache: &'a mut FileCache,
    clock: &'a Clock,
    /// The path of the file that answers, if the host has headers by path.
    served: Option<Vec<u8>>,
}

impl Lookup<'_> {
    fn route(&mut self, target: &Target<'_>, https: Option<u16>) -> Result<Response, StatusCode> {
        let path = &target.path[..];
        if let Some(port) = https.filter(|_| !path.starts_with(b"/.well-known/")) {
            let host = str::from_utf8(target.host).ok().filter(|host| !host.is_empty());
            let host = host.ok_or(StatusCode::BAD_REQUEST)?;
            let port = if port == 443 { String::new() } else { format!(":{port}") };
            return Ok(redirect(format!("https://{host}{port}{}", target.encode(""))));
        }
        if target.is_hidden() {
            return Err(StatusCode::NOT_FOUND);
        }
        let is_directory = path.ends_with(b"/");
        for index in self.host.index.iter().filter(|_| is_directory) {
            if let Some(file) = self.file([path, index.as_bytes()])? {
                return Ok(self.serve([path, index.as_bytes()], &file));
            }
        }
        let status = match self.cache.find(&self.host.root, &[path], self.clock) {
            Ok(Found::File(file)) if !is_directory => return Ok(self.serve([path, b""], &file)),
            Ok(Found::Directory(_)) if !is_directory => return Ok(redirect(target.encode("/"))),
            Ok(Found::Directory(directory)) if self.host.listing => {
                return self.list(directory, path);
            }
            Ok(Found::Directory(_)) => StatusCode::FORBIDDEN,
            Ok(Found::File(_)) | Err(StatusCode::NOT_FOUND) => StatusCode::NOT_FOUND,
            Err(status) => return Err(status),
        };
        // A missing script or image must not be answered with a page.
        let is_page = || {
            let accept = self.request.header("accept").unwrap_or_default();
            extension(path).is_none() || accept.windows(9).any(|word| word == b"text/html")
        };
        let fallback = self.host.fallback.as_ref().filter(|_| is_page()).ok_or(status)?;
        let parts = [b"/", fallback.as_bytes()];
        let file = self.file(parts)?.ok_or(status)?;
        Ok(self.serve(parts, &file))
    }

    /// `None` if there is no regular file.
    fn file<const N: usize>(&mut self, parts: [&[u8]; N]) -> Result<Option<Rc<File>>, StatusCode> {
        match self.cache.find(&self.host.root, &parts, self.clock) {
            Ok(Found::File(file)) => Ok(Some(file)),
            Ok(Found::Directory(_)) | Err(StatusCode::NOT_FOUND) => Ok(None),
            Err(status) => Err(status),
        }
    }

    fn serve(&mut self, parts: [&[u8]; 2], plain: &File) -> Response {
        self.served = (!self.host.paths.is_empty()).then(|| parts.concat());
        if !self.host.precompressed {
            return reply::reply(self.request, plain, &plain.kind, None);
        }
        let accepted = self.request.header("accept-encoding").map(|list| encoding::accepted(&list));
        let packed = accepted.into_iter().flatten().find_map(|(coding, suffix)| {
            let file = self.file([parts[0], parts[1], suffix.as_bytes()]).ok()??;
            (!file.stamp.is_older_than(&plain.stamp)).then_some((coding, file))
        });
        let (coding, file) =
            packed.as_ref().map_or((None, plain), |(coding, file)| (Some(*coding), file));
        reply::reply(self.request, file, &plain.kind, coding)
            .with(VARY, const { HeaderValue::from_static("Accept-Encoding") })
    }

    fn list(&self, directory: std::fs::File, path: &[u8]) -> Result<Response, StatusCode> {
        let root = &self.host.root;
        let describe = |name: &[u8]| {
            self.cache.describe(root, &[root.as_os_str().as_bytes(), path, name].concat())
        };
        let page = listing::render(directory, path, describe)
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok(Response::new(StatusCode::OK)
            .with(CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8"))
            .and(Piece::Bytes(page.into())))
    }

    /// The response for an error status.
    fn failure(&mut self, status: StatusCode) -> Response {
        let page = self.host.not_found.as_ref().filter(|_| status == StatusCode::NOT_FOUND);
        if let Some(Ok(Some(page))) = page.map(|page| self.file([b"/", page.as_bytes()])) {
            return Response::new(status)
                .with(CONTENT_TYPE, page.kind.clone())
                .and(page.whole.clone());
        }
        let response = Response::plain(status);
        match status {
            StatusCode::METHOD_NOT_ALLOWED => {
                response.with(ALLOW, HeaderValue::from_static("GET, HEAD"))
            }
            StatusCode::SERVICE_UNAVAILABLE => response.with(RETRY_AFTER, 1.into()),
            _ => response,
        }
    }
}

fn redirect(location: String) -> Response {
    Response::plain(StatusCode::MOVED_PERMANENTLY).with(LOCATION, text(location))
}
