//! Answers a request from the cache, or else has a helper thread answer it.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;

use http::StatusCode;
use http::header::DATE;
use nearwire_proactor::Io;

use super::cache::{FileCache, Supplier};
use super::clock::Clock;
use super::opener::{Found, Opener, Query};
use super::routes::{self, Client, Files};
use crate::access_log::Entry;
use crate::config::{AccessLog, Config};
use crate::disk::arena::Placed;
use crate::disk::helpers::Job;
use crate::protocol::conditions::Condition;
use crate::protocol::request::Request;
use crate::protocol::responder::{Answer, Responder};
use crate::protocol::response::Response;

/// One thread's view of what is served.
pub struct Site {
    pub config: Arc<Config>,
    pub cache: FileCache,
    pub clock: Clock,
    /// Lines of the access log that the worker has yet to hand to its writer.
    pub lines: Vec<u8>,
    /// Where helper threads report. Without it, this thread waits for the disk itself.
    pub io: Option<Io>,
    /// A buffer that each lookup uses again.
    path: Vec<u8>,
}

/// Answers one client's requests from a site.
pub struct SiteResponder<'a> {
    pub site: &'a mut Site,
    pub client: Client,
    /// The tag with which its connection is woken.
    pub tag: u64,
}

impl Site {
    pub fn new(opener: Arc<Opener>) -> Self {
        Self {
            config: Arc::clone(&opener.config),
            cache: FileCache::new(opener),
            clock: Clock::new(),
            lines: Vec::new(),
            io: None,
            path: Vec::new(),
        }
    }

    /// Serves by other settings from the next request on.
    pub fn reload(&mut self, opener: Arc<Opener>) {
        self.config = Arc::clone(&opener.config);
        self.cache = FileCache::new(opener);
    }
}

impl Responder for SiteResponder<'_> {
    fn respond(&mut self, request: &Request<'_>) -> Answer {
        let (Site { config, cache, clock, path, .. }, client) = (&mut *self.site, self.client);
        let mut files = AtOnce { cache, clock, path, has_missed: false };
        let response = routes::respond(config, request, client, &mut files);
        if !files.has_missed {
            return Answer::Now(finish(response, config, client, clock, || texts(request)));
        }
        // The last path that was looked up is a directory's only if that has no index.
        let start = if path.ends_with(b"/") { Job::start_listing } else { Job::start };
        let (request, mut supplier) = (request.save(), cache.supplier());
        Answer::Later(start(self.waker(), move || {
            let config = Arc::clone(&supplier.opener.config);
            request.with(|request| {
                let response = routes::respond(&config, request, client, &mut supplier);
                finish(response, &config, client, &Clock::new(), || texts(request))
            })
        }))
    }

    fn reject(&mut self, status: StatusCode, line: &[u8]) -> Response {
        let texts = || [line.into(), Vec::new(), Vec::new()];
        finish(Response::plain(status), &self.site.config, self.client, &self.site.clock, texts)
    }

    fn log(&mut self, entry: Entry, sent: u64) {
        entry.finish(sent, &mut self.site.lines);
    }

    fn place(&mut self, parts: [&[u8]; 2]) -> Option<Placed> {
        self.site.cache.place(parts)
    }

    fn waker(&self) -> Option<Waker> {
        self.site.io.as_ref().map(|io| io.waker(self.tag))
    }
}

/// The files that can be had without waiting. After a miss, the response is of no use.
struct AtOnce<'a> {
    cache: &'a mut FileCache,
    clock: &'a Clock,
    path: &'a mut Vec<u8>,
    has_missed: bool,
}

impl AtOnce<'_> {
    fn miss(&mut self) -> StatusCode {
        self.has_missed = true;
        StatusCode::SERVICE_UNAVAILABLE
    }
}

impl Files for AtOnce<'_> {
    fn find(
        &mut self,
        root: &Path,
        parts: &[&[u8]],
        condition: Condition,
    ) -> Result<Found, StatusCode> {
        join(self.path, root, parts);
        match self.cache.find(Query { root, path: self.path, condition }, self.clock) {
            Ok(found) => Ok(found),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(StatusCode::NOT_FOUND),
            Err(_) => Err(self.miss()),
        }
    }

    fn list(&mut self, _: &Path, _: &[u8]) -> Result<String, StatusCode> {
        Err(self.miss())
    }
}

impl Files for Supplier {
    fn find(
        &mut self,
        root: &Path,
        parts: &[&[u8]],
        condition: Condition,
    ) -> Result<Found, StatusCode> {
        let mut path = Vec::new();
        join(&mut path, root, parts);
        let found = Supplier::find(self, Query { root, path: &path, condition }, parts.len() > 1);
        found.map_err(|error| self.opener.status(&error, &path))
    }

    fn list(&mut self, root: &Path, path: &[u8]) -> Result<String, StatusCode> {
        self.opener.list(root, path).map_err(|error| self.opener.status(&error, path))
    }
}

fn join(path: &mut Vec<u8>, root: &Path, parts: &[&[u8]]) {
    path.clear();
    path.extend_from_slice(root.as_os_str().as_bytes());
    parts.iter().for_each(|part| path.extend_from_slice(part));
}

/// Adds the date, and the entry for the log.
fn finish(
    mut response: Response,
    config: &Config,
    client: Client,
    clock: &Clock,
    texts: impl FnOnce() -> [Vec<u8>; 3],
) -> Response {
    if config.access_log != AccessLog::Off {
        let (date, texts) = (clock.date.to_str().unwrap_or_default(), texts());
        let texts = texts.each_ref().map(Vec::as_slice);
        response.entry = Some(Entry::new(client.address, date, response.status, texts));
    }
    response.with(DATE, clock.date.clone())
}

/// The request line, the referrer and the user agent.
fn texts(request: &Request<'_>) -> [Vec<u8>; 3] {
    let line = [request.method, request.target, request.version].join(" ").into();
    let header = |name| request.header(name).unwrap_or_default().into_owned();
    [line, header("referer"), header("user-agent")]
}
