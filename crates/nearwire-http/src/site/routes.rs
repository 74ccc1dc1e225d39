//! From a request to its response: hosts, index files, fallbacks and redirects.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use http::header::{ALLOW, CONTENT_TYPE, LOCATION, RETRY_AFTER, VARY};
use http::{HeaderValue, StatusCode};
use nearwire_net::matches_name;

use super::file::File;
use super::media_type::extension;
use super::opener::Found;
use super::reply;
use crate::config::{Config, Host};
use crate::protocol::conditions::Condition;
use crate::protocol::encoding;
use crate::protocol::request::Request;
use crate::protocol::response::{Piece, Response, text};
use crate::protocol::target::Target;

/// Where files come from.
pub trait Files {
    /// Looks up the path that `parts` make under `root`, for a request with that condition.
    fn find(
        &mut self,
        root: &Path,
        parts: &[&[u8]],
        condition: Condition,
    ) -> Result<Found, StatusCode>;

    /// The page that lists a directory under `root`.
    fn list(&mut self, root: &Path, path: &[u8]) -> Result<String, StatusCode>;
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

/// The response, with all its headers but `Date`.
pub fn respond(
    config: &Config,
    request: &Request<'_>,
    client: Client,
    files: &mut dyn Files,
) -> Response {
    let target = Target::parse(request.target, request.authority);
    let host = choose(&config.hosts, target.as_ref().map_or(&[], |target| target.host));
    let condition = Condition::of(request);
    let mut lookup = Lookup { request, host, files, condition, served: None, used_accept: false };
    let mut response = match target {
        _ if client.refused => lookup.failure(StatusCode::SERVICE_UNAVAILABLE),
        _ if !["GET", "HEAD"].contains(&request.method) => {
            lookup.failure(StatusCode::METHOD_NOT_ALLOWED)
        }
        target => target
            .and_then(|target| lookup.route(&target, client.redirect))
            .unwrap_or_else(|status| lookup.failure(status)),
    };
    if lookup.used_accept {
        response.headers.push((VARY, HeaderValue::from_static("Accept")));
    }
    host.headers.apply(&mut response.headers);
    if let Some(path) = lookup.served.filter(|_| response.status.as_u16() < 400) {
        let rules = host.paths.iter().filter(|(prefix, _)| path.starts_with(prefix.as_bytes()));
        rules.for_each(|(_, headers)| headers.apply(&mut response.headers));
    }
    if request.method == "HEAD" {
        response.body.clear();
    }
    response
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
    files: &'a mut dyn Files,
    condition: Condition,
    /// The path of the file that answers, if the host has headers by path.
    served: Option<Vec<u8>>,
    /// Whether the request's `Accept` has decided the answer.
    used_accept: bool,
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
        for (rank, index) in self.host.index.iter().filter(|_| is_directory).enumerate() {
            if let Some(file) = self.file([path, index.as_bytes()])? {
                return Ok(self.serve([path, index.as_bytes()], &file, rank > 0));
            }
        }
        let status = match self.files.find(&self.host.root, &[path], self.condition) {
            Ok(Found::File(file)) if !is_directory => {
                return Ok(self.serve([path, b""], &file, false));
            }
            Ok(Found::Directory) if !is_directory => return Ok(redirect(target.encode("/"))),
            Ok(Found::Directory) if self.host.listing => return self.list(path),
            Ok(Found::Directory) => StatusCode::FORBIDDEN,
            Ok(Found::File(_)) | Err(StatusCode::NOT_FOUND) => StatusCode::NOT_FOUND,
            Err(status) => return Err(status),
        };
        let fallback = self.host.fallback.as_ref().ok_or(status)?;
        // A missing script or image must not be answered with a page.
        if extension(path).is_some() {
            self.used_accept = true;
            let accept = self.request.header("accept").unwrap_or_default();
            if !accept.windows(9).any(|word| word.eq_ignore_ascii_case(b"text/html")) {
                return Err(status);
            }
        }
        let parts = [b"/", fallback.as_bytes()];
        let file = self.file(parts)?.ok_or(status)?;
        Ok(self.serve(parts, &file, true))
    }

    /// `None` if there is no regular file.
    fn file<const N: usize>(&mut self, parts: [&[u8]; N]) -> Result<Option<Arc<File>>, StatusCode> {
        match self.files.find(&self.host.root, &parts, self.condition) {
            Ok(Found::File(file)) => Ok(Some(file)),
            Ok(Found::Directory) | Err(StatusCode::NOT_FOUND) => Ok(None),
            Err(status) => Err(status),
        }
    }

    fn serve(&mut self, parts: [&[u8]; 2], plain: &File, stands_in: bool) -> Response {
        self.served = (!self.host.paths.is_empty()).then(|| parts.concat());
        if !self.host.precompressed {
            return reply::reply(self.request, plain, &plain.kind, None, stands_in);
        }
        let accepted = self.request.header("accept-encoding").map(|list| encoding::accepted(&list));
        let packed = accepted.into_iter().flatten().find_map(|(coding, suffix)| {
            let file = self.file([parts[0], parts[1], suffix.as_bytes()]).ok()??;
            (!file.version.stamp.is_older_than(&plain.version.stamp)).then_some((coding, file))
        });
        let (coding, file) =
            packed.as_ref().map_or((None, plain), |(coding, file)| (Some(*coding), file));
        reply::reply(self.request, file, &plain.kind, coding, stands_in)
            .with(VARY, const { HeaderValue::from_static("Accept-Encoding") })
    }

    fn list(&mut self, path: &[u8]) -> Result<Response, StatusCode> {
        let page = self.files.list(&self.host.root, path)?;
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
                .and(page.piece(0..page.len()));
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
