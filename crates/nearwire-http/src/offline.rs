//! A connection with no socket, for fuzzing.

use std::sync::Arc;

use nearwire_net::Outbox;

use crate::Config;
use crate::protocol::http1::Http1;
use crate::protocol::http2::Http2;
use crate::site::{Client, Site, Visit};

/// Gives the output and the access log of a connection that receives `chunks` and then ends.
pub fn converse<'a>(
    config: Config,
    http2: bool,
    chunks: impl IntoIterator<Item = &'a [u8]>,
) -> [Vec<u8>; 2] {
    let size = config.limits.header_size;
    let (mut site, mut output) = (Site::new(Arc::new(config)), Vec::new());
    let (mut one, mut two, mut outbox) =
        (Http1::new(size, false), Http2::new(size), Outbox::default());
    let visit = &mut Visit(&mut site, Client::default());
    for chunk in chunks.into_iter().map(Some).chain([None]) {
        if chunk.is_none() {
            one.end_input();
            two.end_input();
        }
        let mut chunk = chunk.unwrap_or_default();
        loop {
            match http2 {
                true => two.advance(chunk, &mut outbox, visit),
                false => _ = one.advance(chunk, &mut outbox, output.len() as u64, visit),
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
