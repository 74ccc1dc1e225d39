//! A connection with no socket, for fuzzing.

use std::sync::Arc;

use nearwire_net::Outbox;

use crate::config::Config;
use crate::protocol::http1::Http1;
use crate::protocol::http2::Http2;
use crate::site::opener::Opener;
use crate::site::responder::{Site, SiteResponder};
use crate::site::routes::Client;

/// Gives the output and the access log of a connection that receives `chunks` and then ends.
pub fn simulate<'a>(
    config: Config,
    is_http2: bool,
    chunks: impl IntoIterator<Item = &'a [u8]>,
) -> [Vec<u8>; 2] {
    let size = config.limits.header_size;
    let mut site = Site::new(Arc::new(Opener::new(config, None)));
    let (mut http1, mut http2) = (Http1::new(size, false), Http2::new(size));
    let mut outbox = Outbox::default();
    let mut output = Vec::new();
    let responder = &mut SiteResponder { site: &mut site, client: Client::default(), tag: 0 };
    for chunk in chunks.into_iter().map(Some).chain([None]) {
        if chunk.is_none() {
            http1.end_input();
            http2.end_input();
        }
        let mut chunk = chunk.unwrap_or_default();
        loop {
            match is_http2 {
                true => http2.advance(chunk, &mut outbox, responder),
                false => http1.advance(chunk, &mut outbox, output.len() as u64, responder),
            }
            if outbox.is_empty() {
                break;
            }
            output.extend(outbox.take().concat());
            chunk = &[];
        }
    }
    [output, site.lines]
}
