//! What happens when times run out, and the drain.

use std::time::{Duration, Instant};

use super::{Hub, Port, Protocol, Session, State, key};
use crate::router::PeerId;

/// How long a publisher is left unread while a subscriber catches up.
const SLOWING: Duration = Duration::from_millis(2);
/// A drain ends when NATS has been quiet for the first of these, or has had the second.
const QUIET: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];

#[derive(Default)]
pub struct Times {
    /// When to look for requests that are too old.
    expiry: Option<Instant>,
    /// When these publishers are read again.
    slowed: Option<(Instant, Vec<PeerId>)>,
    drain: Option<Drain>,
}

struct Drain {
    began: Instant,
    deadline: Instant,
    /// The next look, and how much had been published by the last.
    next: (Instant, u64),
}

impl<P: Port> Hub<P> {
    /// When [`tick`](Self::tick) is next needed.
    pub fn next_tick(&self) -> Option<Instant> {
        let Times { expiry, slowed, drain } = &self.times;
        let drain = drain.as_ref().map(|drain| drain.next.0);
        [self.dues.first().map(|due| due.0), *expiry, slowed.as_ref().map(|it| it.0), drain]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn tick(&mut self) {
        let now = self.now;
        while let Some(&(_, id)) = self.dues.first().filter(|&&(due, _)| due <= now) {
            self.set_due(id, None);
            match self.peers[key(id)].session {
                Session::Nats(_) => self.ping(id),
                Session::Stranger(Some(_)) => self.dismiss(id, nearwire_wire::work::UNAUTHORIZED),
                Session::Stranger(None) => self.dismiss(id, "the handshake took too long"),
                _ => self.abort(id),
            }
        }
        if self.times.expiry.take_if(|due| *due <= now).is_some() {
            self.router.expire(now);
        }
        for id in self.times.slowed.take_if(|(due, _)| *due <= now).into_iter().flat_map(|it| it.1)
        {
            if let Some(Session::Nats(session)) = self.peer(id).map(|peer| &mut peer.session) {
                session.is_slowed = false;
                self.touch(id);
            }
        }
        self.deliver_events();
        self.go_on_draining();
    }

    /// Has a peer looked at `after` this long. One that is closing is then removed.
    pub fn set_due(&mut self, id: PeerId, after: Option<Duration>) {
        let due = after.map(|after| self.now + after);
        if let Some(old) = std::mem::replace(&mut self.peers[key(id)].due, due) {
            self.dues.remove(&(old, id));
        }
        self.dues.extend(due.map(|due| (due, id)));
    }

    pub(super) fn plan_expiry(&mut self) {
        if self.times.expiry.is_none() && self.router.bytes > 0 {
            let limits = [self.limits.queue_age, self.limits.deadline].into_iter();
            let shortest = limits.filter(|limit| !limit.is_zero()).min().unwrap_or_default();
            self.times.expiry = Some(self.now + Duration::from_millis(250).min(shortest / 8));
        }
    }

    pub(super) fn slow_down(&mut self, id: PeerId) {
        if let Session::Nats(session) = &mut self.peers[key(id)].session
            && !std::mem::replace(&mut session.is_slowed, true)
        {
            self.times.slowed.get_or_insert((self.now + SLOWING, Vec::new())).1.push(id);
        }
    }

    /// Refuses further requests, and closes every peer when the accepted ones have ended, or after
    /// `patience`.
    pub fn drain(&mut self, patience: Duration) {
        let (now, is_first) = (self.now, !self.is_draining());
        let next = (now, self.counts.published.wrapping_sub(1));
        self.times.drain = Some(Drain { began: now, deadline: now + patience, next });
        self.router.drain(now);
        for id in self.ids(|protocol| is_first && protocol == Protocol::Nats) {
            self.greet(id, true);
        }
        self.tick();
    }

    pub fn is_draining(&self) -> bool {
        self.times.drain.is_some()
    }

    pub fn is_drained(&self) -> bool {
        self.is_draining() && self.census[..2] == [0, 0]
    }

    fn go_on_draining(&mut self) {
        let (now, published) = (self.now, self.counts.published);
        let Some(drain) = self.times.drain.as_mut().filter(|drain| drain.next.0 <= now) else {
            return;
        };
        let has_nats = self.census[Protocol::Nats as usize] > 0;
        let is_quiet = !has_nats || drain.next.1 == published || now >= drain.began + QUIET[1];
        drain.next = (now + if has_nats { QUIET[0] } else { QUIET[0] / 10 }, published);
        let (is_late, is_over) =
            (now >= drain.deadline, now >= drain.deadline + Duration::from_secs(1));
        if is_late && self.router.bytes > 0 {
            self.router.give_up();
            self.deliver_events();
        }
        if is_late || (is_quiet && self.router.bytes == 0) {
            for id in self.ids(|protocol| protocol != Protocol::Probe) {
                match self.peers[key(id)].state {
                    State::Closing if is_over => self.abort(id),
                    _ => self.close(id),
                }
            }
        }
    }

    fn ids(&self, chosen: impl Fn(Protocol) -> bool) -> Vec<PeerId> {
        self.peers
            .iter()
            .filter(|(_, peer)| chosen(peer.protocol))
            .map(|(_, peer)| peer.id)
            .collect()
    }
}
