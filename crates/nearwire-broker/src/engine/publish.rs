//! Subscriptions, and the delivery of a NATS message to them and to the work queues.

use std::time::Duration;

use nearwire_net::Outbox;
use nearwire_proactor::Bytes;
use nearwire_wire::nats::{Message, NO_RESPONDERS, error_headers, is_pattern, tokens};
use nearwire_wire::units::format_count;

use super::nats::write_error;
use super::peer::{self, Route, Session, Transport};
use super::state::{Engine, Subscription};
use crate::job::{Origin, PeerId};
use crate::reassembly::Source;
use crate::router::Outcome;

/// The limit for each connection.
const MAX_SUBSCRIPTIONS: usize = 1_000_000;
/// Publishers are slowed down only for a subscriber that has read within this time.
const ACTIVE_WITHIN: Duration = Duration::from_millis(50);

impl Subscription {
    /// About how much memory it takes, with its nodes in the subject tree.
    fn memory(&self) -> usize {
        200 + 2 * self.pattern.len()
            + self.group.len()
            + 2 * self.sid.len()
            + 200 * tokens(&self.pattern).count()
    }
}

impl<T: Transport> Engine<T> {
    /// False if it was refused.
    pub(super) fn subscribe(
        &mut self,
        id: PeerId,
        pattern: &[u8],
        group: &[u8],
        sid: &[u8],
    ) -> bool {
        let key = self.subscriptions.vacant_key();
        let Some((session, transport)) = self.nats(id) else { return false };
        if session.sids.contains_key(sid) {
            return true;
        }
        if !is_pattern(pattern) {
            write_error(transport.outbox(), "Invalid Subject");
            return false;
        }
        if session.sids.len() >= MAX_SUBSCRIPTIONS {
            write_error(transport.outbox(), "maximum subscriptions exceeded");
            return false;
        }
        let [pattern, group, sid] = [pattern, group, sid].map(Box::<[u8]>::from);
        let new = Subscription { peer: id, pattern, group, sid, delivered: 0, max: u64::MAX };
        session.sids.insert(new.sid.clone(), key);
        session.subscribed += new.memory();
        self.subjects.insert(&new.pattern, key);
        self.subscriptions.insert(new);
        true
    }

    pub(super) fn limit_subscription(&mut self, id: PeerId, sid: &[u8], max: u64) {
        let Some(&key) = self.nats(id).and_then(|(session, _)| session.sids.get(sid)) else {
            return;
        };
        self.subscriptions[key].max = max;
        if self.subscriptions[key].delivered >= max {
            self.unsubscribe(key);
        }
    }

    pub(super) fn unsubscribe(&mut self, key: usize) {
        let Some(old) = self.subscriptions.try_remove(key) else { return };
        self.subjects.remove(&old.pattern, key);
        if let Some((session, _)) = self.nats(old.peer) {
            session.sids.remove(&old.sid);
            if session.sids.capacity() > 4 * session.sids.len() + 64 {
                session.sids.shrink_to(2 * session.sids.len());
            }
            session.subscribed -= old.memory();
        }
    }

    pub(super) fn publish(&mut self, id: PeerId, message: Message<'_>, source: Source<'_>) {
        self.counts.published += 1;
        self.counts.published_bytes += (message.headers.len() + message.payload.len()) as u64;
        let Some((session, _)) = self.nats(id) else { return };
        let mut route = std::mem::take(&mut session.route);
        let wants_status = session.no_responders;
        let skipped = (!session.echo).then_some(id);
        let is_large = message.payload.len() >= Outbox::SHARED_FROM;
        let shared = is_large.then(|| source.share(message.payload, &self.pool));
        self.find(message.subject, &mut route);
        let (mut count, is_behind) = self.fan_out(&route, message, shared.as_ref(), skipped);
        if let Some((session, _)) = self.nats(id) {
            session.route = route;
        }
        if is_behind {
            self.slow_down(id);
        }
        if message.reply.is_empty() {
            return;
        }
        if let Some(name) = message.subject.strip_prefix(b"work.").filter(|name| !name.is_empty()) {
            let payload = shared.unwrap_or_else(|| Bytes::copy_from_slice(message.payload));
            self.enter_queue(name, message.reply, payload, count > 0);
            count += 1;
        }
        // A JetStream request gets "no responders" even if a subscriber to `>` has received it, so
        // that the client learns that there is no JetStream.
        if wants_status && (count == 0 || message.subject.starts_with(b"$JS.API.")) {
            let mut route = Route::default();
            self.find(message.reply, &mut route);
            // A member of a queue group waits for work, not for an answer.
            let is_inbox = |it: &Subscription| it.peer == id && it.group.is_empty();
            if let Some(&key) = route.keys.iter().find(|&&key| is_inbox(&self.subscriptions[key])) {
                let status = Message {
                    subject: message.reply,
                    headers: NO_RESPONDERS,
                    ..Message::default()
                };
                self.deliver(key, status, None);
            }
        }
    }

    /// Submits a request on `work.NAME` to that queue. If NATS subscribers have received it and the
    /// queue has no workers, it is left to those subscribers.
    fn enter_queue(&mut self, name: &[u8], reply: &[u8], payload: Bytes, is_delivered: bool) {
        let refusal = match self.router.open(name) {
            Ok(name) => {
                let is_theirs = is_delivered && self.router.queues[&name].workers == 0;
                let is_full = self.router.is_full(&name);
                if !is_theirs && !is_full {
                    self.router.submit(&name, Origin::Subject(reply.into()), payload, self.now);
                }
                self.router.remove_if_unused(&name);
                (is_full && !is_theirs).then_some("the queue is full")
            }
            Err(reason) => (!is_delivered).then_some(reason),
        };
        if let Some(reason) = refusal {
            self.answer_subject(reply, Err(reason.into()));
        }
        self.deliver_events();
    }

    /// Publishes a request's outcome to its reply subject. An error has the headers that NATS
    /// services use, and its reason as the payload.
    pub(super) fn answer_subject(&mut self, subject: &[u8], outcome: Outcome) {
        let limit = self.limits.max_payload;
        let outcome = outcome.and_then(|reply| match reply.len() {
            len if len > limit => {
                let [len, limit] = [len, limit].map(|count| format_count(count as u64));
                Err(format!("a {len}-byte reply is over NATS's limit of {limit} bytes").into())
            }
            _ => Ok(reply),
        });
        let (headers, payload) = match outcome {
            Ok(reply) => (Vec::new(), reply),
            Err(reason) => {
                let reason = reason.slice(..reason.len().min(4096));
                (error_headers(&String::from_utf8_lossy(&reason)), reason)
            }
        };
        let mut route = Route::default();
        self.find(subject, &mut route);
        let message = Message { subject, reply: &[], headers: &headers, payload: &payload };
        self.fan_out(&route, message, Some(&payload), None);
    }

    /// Brings `route` up to date for `subject`.
    #[inline]
    fn find(&self, subject: &[u8], route: &mut Route) {
        if route.version == self.subjects.version && route.subject == subject {
            return;
        }
        route.version = self.subjects.version;
        subject.clone_into(&mut route.subject);
        route.keys.clear();
        self.subjects.find(subject, &mut route.keys);
        route.has_groups = route.keys.iter().any(|&key| !self.subscriptions[key].group.is_empty());
        if route.has_groups {
            route.keys.sort_by_key(|&key| &self.subscriptions[key].group);
        }
    }

    /// Delivers a message along a route, to any peer but `skipped`. Gives how many got it, and
    /// whether any of those is falling behind.
    #[inline]
    fn fan_out(
        &mut self,
        route: &Route,
        message: Message<'_>,
        shared: Option<&Bytes>,
        skipped: Option<PeerId>,
    ) -> (usize, bool) {
        let (mut count, mut is_behind, mut keys) = (0, false, &route.keys[..]);
        while let [first, ..] = keys {
            // A delivery can cut a peer off and remove its subscriptions, so a key may be gone.
            let group = |key: &usize| self.subscriptions.get(*key).map(|it| &it.group);
            let is_member = |key: &&usize| group(key).is_none_or(|name| Some(name) == group(first));
            let is_alone = !route.has_groups || group(first).is_none_or(|name| name.is_empty());
            let len = if is_alone { 1 } else { keys.iter().take_while(is_member).count() };
            let (members, rest) = keys.split_at(len);
            // One member of a group gets the message: the first that can, from a random start.
            let start = if len > 1 { self.random.usize(..len) } else { 0 };
            let (before, after) = members.split_at(start);
            let is_fit = |key: &&usize| {
                self.subscriptions.get(**key).is_some_and(|it| Some(it.peer) != skipped)
            };
            if let Some(&key) = after.iter().chain(before).find(is_fit) {
                is_behind |= self.deliver(key, message, shared);
                count += 1;
            }
            keys = rest;
        }
        self.enforce_total();
        (count, is_behind)
    }

    /// Delivers to one subscription. True if the subscriber is falling behind: it is reading, and
    /// yet over half of its backlog is used.
    #[inline]
    fn deliver(&mut self, key: usize, mut message: Message<'_>, shared: Option<&Bytes>) -> bool {
        let subscription = &mut self.subscriptions[key];
        let (id, limit) = (subscription.peer, self.limits.backlog);
        let peer = &mut self.peers[peer::key(id)];
        let Session::Nats(session) = &mut peer.session else { return false };
        if !session.headers {
            message.headers = &[];
        }
        let (sid, outbox) = (&*subscription.sid, peer.transport.outbox());
        let head =
            message.subject.len() + sid.len() + message.reply.len() + message.headers.len() + 32;
        match shared.filter(|payload| payload.len() >= Outbox::SHARED_FROM) {
            Some(payload) => {
                message.write_head(Some(sid), outbox.reserve(head));
                outbox.share(payload.clone());
                outbox.write(b"\r\n");
            }
            None => message.write(Some(sid), outbox.reserve(head + message.payload.len())),
        }
        let backlog = peer.transport.backlog();
        let is_behind = backlog > limit / 2
            && session.last_read.is_some_and(|then| self.now < then + ACTIVE_WITHIN);
        self.counts.delivered += 1;
        subscription.delivered += 1;
        if subscription.delivered >= subscription.max {
            self.unsubscribe(key);
        }
        if backlog > limit {
            self.overflow(id);
        }
        self.mark_dirty(id);
        is_behind
    }

    pub(super) fn overflow(&mut self, id: PeerId) {
        self.cut_off(id, "limits.backlog", self.limits.backlog);
    }
}
