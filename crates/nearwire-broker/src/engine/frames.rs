//! What each frame from a client or a worker means.

use std::collections::VecDeque;

use nearwire_proactor::Bytes;
use nearwire_wire::frame::Header;
use nearwire_wire::units::format_count;
use nearwire_wire::work::{
    self, CANCEL, CLIENT, CLIENT_WITH_IDS, CREDENTIALS, DATA, ERROR, ID, WORKER,
    WORKER_WITH_PREFETCH,
};

use super::peer::{Client, Order, Session, Transport, key};
use super::state::Engine;
use crate::credentials::Shown;
use crate::job::PeerId;
use crate::reassembly::{Source, Step};

/// The limit on a message from a peer that has not been admitted.
const MAX_HANDSHAKE: u64 = 4096;
const EXPECTED: &str =
    "the first message must have tag 2 or 3 for a client, or 4 or 5 for a worker, and name a queue";

impl<T: Transport> Engine<T> {
    pub(super) fn take_frame(&mut self, id: PeerId, source: Source<'_>) -> Step {
        let header = Header::parse(source.bytes);
        // Only a message's start can be deferred, so one whose tag has not come counts as a request.
        if source.is_fresh && !self.may_send(id, header.map_or(DATA, |(_, tag, _)| tag)) {
            return Step::Defer;
        }
        let Some((len, tag, start)) = header else { return Step::Partial };
        if len > self.max_message(id, tag) {
            self.handle_frame(id, tag, Err(len));
            return Step::Took(len.saturating_add(start as u64));
        }
        let end = start + len as usize;
        let Some(payload) = source.bytes.get(start..end) else { return Step::Needs(end) };
        if !self.take_id(id, tag, payload) {
            self.handle_frame(id, tag, Ok(source.share(payload, &self.pool)));
        }
        Step::Took(end as u64)
    }

    /// Takes a message from a transport that delivers them whole.
    pub fn receive_frame(&mut self, id: PeerId, tag: u8, payload: &[u8]) {
        let len = payload.len() as u64;
        if len > self.max_message(id, tag) {
            self.handle_frame(id, tag, Err(len));
        } else if !self.take_id(id, tag, payload) {
            self.handle_frame(id, tag, Ok(self.pool.copy(payload)));
        }
        self.enforce_total();
    }

    fn max_message(&self, id: PeerId, tag: u8) -> u64 {
        match (&self.peers[key(id)].session, tag) {
            (Session::Handshake(_), _) => MAX_HANDSHAKE,
            (_, ID | CANCEL) => size_of::<u64>() as u64,
            _ => self.limits.max_message as u64,
        }
    }

    /// Handles a frame that has a request's id, which needs no copy. False for any other frame, and
    /// for one that this peer may not send.
    fn take_id(&mut self, id: PeerId, tag: u8, payload: &[u8]) -> bool {
        let (ID | CANCEL, Some(number)) = (tag, work::parse_id(payload)) else { return false };
        match (&self.peers[key(id)].session, tag) {
            (Session::Worker, ID) => self.router.expect_answer(id, number),
            (Session::Client(Client { order: Order::AsReady, .. }), CANCEL) => {
                self.cancel_request(id, number)
            }
            _ => return false,
        }
        true
    }

    /// For a frame that is over the limit, `payload` is an error with its length.
    fn handle_frame(&mut self, id: PeerId, tag: u8, payload: Result<Bytes, u64>) {
        let limit = self.limits.max_message as u64;
        let too_long = |what, len| {
            let [len, limit] = [len, limit].map(format_count);
            Bytes::from(format!("a {len}-byte {what} is over the broker's limit of {limit} bytes"))
        };
        let peer = &mut self.peers[key(id)];
        match (&mut peer.session, tag, payload) {
            (Session::Handshake(None), CLIENT..=WORKER_WITH_PREFETCH, Ok(name))
                if self.verifier.wanted.is_none() =>
            {
                self.admit(id, tag, &name);
            }
            (Session::Handshake(said @ None), CLIENT..=WORKER_WITH_PREFETCH, Ok(name)) => {
                *said = Some((tag, name))
            }
            (Session::Handshake(None), ..) => self.close_with_error(id, EXPECTED),
            (Session::Handshake(Some(_)), CREDENTIALS, Ok(shown)) => {
                self.log_in(id, Shown::from_frame(&shown))
            }
            (Session::Handshake(Some(_)), ..) => self.refuse(id),
            (Session::Client(_), DATA, payload) => {
                self.take_request(id, payload.map_err(|len| too_long("request", len)));
            }
            (Session::Worker, DATA | ERROR, payload) => {
                let outcome = payload.map_err(|len| too_long("reply", len));
                let outcome =
                    outcome.and_then(|bytes| if tag == DATA { Ok(bytes) } else { Err(bytes) });
                if !self.router.answer(id, outcome, self.now) {
                    self.close_with_error(id, "a worker replied while it had no request");
                }
            }
            // Credentials that were not needed are accepted, but only once. Otherwise a peer that
            // never reads could make the answers pile up.
            (Session::Client(_) | Session::Worker, CREDENTIALS, shown)
                if !peer.has_sent_credentials =>
            {
                peer.has_sent_credentials = true;
                peer.transport.send_frame(CREDENTIALS, Bytes::new());
                let shown = shown.ok().filter(|shown| shown.len() as u64 <= MAX_HANDSHAKE);
                if peer.shown.is_none() {
                    self.keep_credentials(id, Shown::from_frame(&shown.unwrap_or_default()));
                }
                self.mark_dirty(id);
            }
            (Session::Worker, ID, _)
            | (Session::Client(Client { order: Order::AsReady, .. }), CANCEL, _) => {
                self.close_with_error(id, "an id has 8 bytes");
            }
            _ => self.close_with_error(id, &format!("tag {tag} means nothing here")),
        }
        self.deliver_events();
    }

    /// Admits a peer whose credentials are right.
    pub(super) fn finish_handshake(&mut self, id: PeerId) {
        let peer = &mut self.peers[key(id)];
        if let Session::Handshake(Some((role, name))) = &peer.session {
            let (role, name) = (*role, name.clone());
            peer.transport.send_frame(CREDENTIALS, Bytes::new());
            self.admit(id, role, &name);
        }
    }

    fn admit(&mut self, id: PeerId, role: u8, greeting: &[u8]) {
        let parsed = match role {
            WORKER_WITH_PREFETCH => work::parse_prefetch_greeting(greeting),
            _ => Ok((1, greeting)),
        };
        let opened = parsed.and_then(|(prefetch, name)| Ok((prefetch, self.router.open(name)?)));
        let (prefetch, queue) = match opened {
            Ok(opened) => opened,
            Err(reason) => return self.close_with_error(id, reason),
        };
        self.set_timer(id, None);
        self.peers[key(id)].session = if matches!(role, WORKER | WORKER_WITH_PREFETCH) {
            self.router.add_worker(id, &queue, prefetch.into(), self.now);
            Session::Worker
        } else {
            self.router.add_client(&queue);
            let order = match role {
                CLIENT_WITH_IDS => Order::AsReady,
                _ => Order::OfRequests(VecDeque::new()),
            };
            Session::Client(Client { queue, order, ..Client::default() })
        };
        self.mark_dirty(id);
    }
}
