//! Timeouts, and the drain that follows a stop.

use std::time::{Duration, Instant};

use super::peer::{Protocol, Session, State, Transport, key};
use super::state::{Drain, Engine, Timers};
use crate::job::PeerId;

/// How long a publisher is left unread while a subscriber catches up.
const PUBLISHER_PAUSE: Duration = Duration::from_millis(2);
/// A drain closes NATS clients once nothing has been published for this long.
const QUIET: Duration = Duration::from_millis(250);
/// It closes them after this long even if they go on publishing.
const MAX_NATS_DRAIN: Duration = Duration::from_secs(2);
/// How long after a drain's deadline the peers that are still closing are removed.
const ABORT_AFTER: Duration = Duration::from_secs(1);

impl<T: Transport> Engine<T> {
    /// When [`tick`](Self::tick) is next needed.
    pub fn next_tick(&self) -> Option<Instant> {
        let Timers { expiry, slowed, drain } = &self.timers;
        let due = self.peer_timers.first().map(|&(at, _)| at);
        let slowed = slowed.as_ref().map(|&(at, _)| at);
        let drain = drain.as_ref().map(|drain| drain.next_check);
        [due, *expiry, slowed, drain].into_iter().flatten().min()
    }

    pub fn tick(&mut self) {
        let now = self.now;
        while let Some(&(_, id)) = self.peer_timers.first().filter(|&&(due, _)| due <= now) {
            self.set_timer(id, None);
            match self.peers[key(id)].session {
                Session::Nats(_) => self.ping(id),
                Session::Client(_) => self.check_departure(id),
                Session::Handshake(_) if self.peers[key(id)].awaits_login => {
                    self.close_with_error(id, "the broker has too many other logins to check")
                }
                Session::Handshake(Some(_)) => {
                    self.close_with_error(id, nearwire_wire::work::UNAUTHORIZED)
                }
                Session::Handshake(None) => {
                    self.close_with_error(id, "the handshake took too long")
                }
                _ => self.abort(id),
            }
        }
        if self.timers.expiry.take_if(|due| *due <= now).is_some() {
            self.router.expire(now);
        }
        let resumed = self.timers.slowed.take_if(|(due, _)| *due <= now);
        for id in resumed.into_iter().flat_map(|(_, ids)| ids) {
            if let Some(Session::Nats(session)) = self.peer(id).map(|peer| &mut peer.session) {
                session.is_slowed = false;
                self.mark_dirty(id);
            }
        }
        self.deliver_events();
        self.check_drain();
    }

    /// Sets or clears a peer's timer. [`tick`](Self::tick) decides by its session what happens
    /// then.
    pub fn set_timer(&mut self, id: PeerId, after: Option<Duration>) {
        let due = after.map(|after| self.now + after);
        if let Some(old) = std::mem::replace(&mut self.peers[key(id)].due, due) {
            self.peer_timers.remove(&(old, id));
        }
        self.peer_timers.extend(due.map(|due| (due, id)));
    }

    /// Sets the timer for requests that are too old, while there are any requests.
    pub(super) fn plan_expiry(&mut self) {
        if self.timers.expiry.is_none() && self.router.bytes > 0 {
            let limits = [self.limits.queue_age, self.limits.deadline].into_iter();
            let shortest = limits.filter(|limit| !limit.is_zero()).min().unwrap_or_default();
            self.timers.expiry = Some(self.now + Duration::from_millis(250).min(shortest / 8));
        }
    }

    pub(super) fn slow_down(&mut self, id: PeerId) {
        if let Session::Nats(session) = &mut self.peers[key(id)].session
            && !std::mem::replace(&mut session.is_slowed, true)
        {
            self.timers.slowed.get_or_insert((self.now + PUBLISHER_PAUSE, Vec::new())).1.push(id);
        }
    }

    /// Refuses further requests, and closes every peer when the accepted ones have ended, or after
    /// `timeout`.
    pub fn drain(&mut self, timeout: Duration) {
        let now = self.now;
        let is_first = !self.is_draining();
        // A count that differs from the real one keeps the first check from finding NATS quiet.
        let published = self.counts.published.wrapping_sub(1);
        self.timers.drain =
            Some(Drain { began: now, deadline: now + timeout, next_check: now, published });
        self.router.drain(now);
        for id in self.ids(|protocol| is_first && protocol == Protocol::Nats) {
            if self.nats(id).is_some_and(|(session, _)| session.takes_updates()) {
                self.send_info(id);
            }
        }
        self.tick();
    }

    pub fn is_draining(&self) -> bool {
        self.timers.drain.is_some()
    }

    pub fn is_drained(&self) -> bool {
        self.is_draining() && self.connections() == 0
    }

    fn check_drain(&mut self) {
        let (now, published) = (self.now, self.counts.published);
        let Some(drain) = self.timers.drain.as_mut().filter(|drain| drain.next_check <= now) else {
            return;
        };
        let has_nats = self.peer_counts[Protocol::Nats as usize] > 0;
        let is_quiet =
            !has_nats || drain.published == published || now >= drain.began + MAX_NATS_DRAIN;
        drain.published = published;
        drain.next_check = now + if has_nats { QUIET } else { QUIET / 10 };
        let is_late = now >= drain.deadline;
        let is_over = now >= drain.deadline + ABORT_AFTER;
        if is_late && self.router.bytes > 0 {
            self.router.fail_all();
            self.deliver_events();
        }
        if is_late || (is_quiet && self.router.bytes == 0) {
            for id in self.ids(|protocol| protocol != Protocol::Metrics) {
                match self.peers[key(id)].state {
                    State::Closing if is_over => self.abort(id),
                    _ => self.close(id),
                }
            }
        }
    }
}
