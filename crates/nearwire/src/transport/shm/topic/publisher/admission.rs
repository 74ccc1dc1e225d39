//! How a publisher finds its subscribers, and connects to them.

use std::collections::hash_map::Entry;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::clock::monotonic;

use super::{ShmPublisher, Spooled};
use crate::error::{ErrorKind, Result};
use crate::memory::layout::{LINE, MESSAGES, SENDER, greeting, shape};
use crate::memory::region::{Access, Region, Shared};
use crate::transport::shm::connection::control::Control;
use crate::transport::shm::connection::handshake;
use crate::transport::shm::names::name::{Dial, Name};
use crate::transport::shm::names::statistics::Label;
use crate::transport::shm::topic::broadcast_ring::slots_for;
use crate::transport::shm::topic::feed::Feed;
use crate::transport::shm::topic::members::{Members, Role};
use crate::transport::shm::topic::spool::{Lane, Spool};
use crate::transport::shm::topic::terms::Terms;
use crate::wait::deadline::Deadline;

/// What came of an attempt to connect to a subscriber.
enum Reach {
    Connected,
    /// It has gone, or does not listen yet and will knock.
    Absent,
    /// Too much is waiting for it already.
    Crowded,
}

impl ShmPublisher {
    /// Takes the knocks of new subscribers, and keeps this publisher's name in place.
    pub(super) fn hear_door(&mut self) -> Result<()> {
        self.knocked |= self.listener.keep_name(&self.poller)?;
        while self.listener.accept()?.is_some() {
            self.knocked = true;
        }
        Ok(())
    }

    /// Gives a feed to each subscriber that has none, or else a lane of its spool.
    pub(super) fn answer_door(&mut self) -> Result<()> {
        if !self.knocked {
            return Ok(());
        }
        let (mut publishers, mut subscribers) = (Vec::new(), Vec::new());
        for (name, role) in self.roster.members()? {
            match role {
                Role::Subscriber(terms) => subscribers.push((name, terms)),
                Role::Publisher if Members::is_live(&name).unwrap_or(true) => publishers.push(name),
                Role::Publisher => {}
            }
        }
        self.spooled
            .retain(|spooled| subscribers.iter().any(|(name, _)| name.file() == spooled.file));
        for (name, chosen) in subscribers {
            if !self.feeds.iter().any(|(_, feed)| feed.name.file() == name.file()) {
                let terms = chosen.or(Terms::chosen(&self.options)).unwrap_or(Terms::DEFAULT);
                self.admit(&name, terms, &publishers)?;
            }
        }
        self.dialled.retain(|file, _| self.spooled.iter().any(|spooled| spooled.file == *file));
        self.knocked = false;
        Ok(())
    }

    fn admit(&mut self, name: &Name, terms: Terms, publishers: &[Name]) -> Result<()> {
        let spool = Spool::of(name);
        let spooled = self.spooled.iter().position(|spooled| spooled.file == name.file());
        // A blocking subscriber gets the whole history, and any other as much as it would keep.
        let kept = match spooled {
            Some(_) => None,
            None if terms.blocks() => Some(self.history.len()),
            None => Some(self.history.len().min(terms.depth)),
        };
        let reach = match spool.is_crowded(publishers) {
            Ok(true) => Ok(Reach::Crowded),
            Ok(false) => self.connect(name, &spool, terms, kept),
            Err(error) => Err(error),
        };
        let reach = match reach {
            // One that this publisher may not reach is none of its subscribers.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Reach::Absent,
            reach => reach?,
        };
        let is_live = matches!(reach, Reach::Connected) || Members::is_live(name)?;
        match (reach, spooled) {
            (Reach::Crowded, None) if is_live => {
                self.spool(name, spool, terms, kept.unwrap_or(0))?
            }
            (Reach::Connected, Some(index)) => self.spooled.remove(index).lane.hand_over(),
            (_, Some(index)) if !is_live => drop(self.spooled.remove(index)),
            _ => {}
        }
        Ok(())
    }

    fn spool(&mut self, name: &Name, spool: Spool, terms: Terms, kept: usize) -> Result<()> {
        let mut lane = match Lane::open(spool, terms, self.key) {
            // The subscriber is leaving.
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(()),
            lane => lane?,
        };
        // A subscriber that came later has knocked, and expects to hear from this publisher.
        lane.is_known = self.is_open;
        self.history.last(kept).for_each(|item| item.lend(|bytes| lane.push(item.tag, bytes)));
        self.spooled.push(Spooled { file: name.file().into(), lane });
        Ok(())
    }

    /// Offers a wheel with the last `kept` messages. With `None`, the subscriber has had all that
    /// was published through its spool.
    fn connect(
        &mut self,
        name: &Name,
        spool: &Spool,
        terms: Terms,
        kept: Option<usize>,
    ) -> Result<Reach> {
        let notice = spool.leave_notice(&self.listener.claim.name);
        let control = match self.dialled.entry(name.file().into()) {
            Entry::Occupied(dialled) => dialled.into_mut(),
            Entry::Vacant(vacant) => match name.connect()? {
                Dial::Connected(socket) => vacant.insert(Control::new(socket)),
                Dial::Busy => return Ok(Reach::Crowded),
                Dial::Nobody => return Ok(Reach::Absent),
            },
        };
        if !control.is_alive()? {
            return Ok(Reach::Absent);
        }
        let skipped = kept.map_or(0, |kept| self.board.get(MESSAGES).saturating_sub(kept as u64));
        let kept = kept.unwrap_or(0);
        let mut options = self.options;
        options.capacity = slots_for(terms.depth.max(kept)) * LINE;
        let label = Label {
            publisher: self.key,
            depth: terms.depth.max(kept) as u64,
            ..Label::of(shape::WHEEL, name)
        };
        let now = monotonic();
        let greeting = [
            (greeting::TERMS, terms.encode()),
            (greeting::OPENED, self.opened),
            (greeting::CONNECTED, now),
            (greeting::SKIPPED, skipped),
            (greeting::ACTIVE, now),
        ];
        let prepare = |region: &Region| {
            label.write(region);
            greeting.iter().for_each(|&(at, word)| region.view().store(at, word, Relaxed));
        };
        let offered =
            match handshake::offer(control, false, Some(&prepare), &options, &mut Deadline::Now) {
                // This user has too many descriptors in flight.
                Err(error) if error.is_wait() => return Ok(Reach::Crowded),
                offered => offered?,
            };
        let Some((control, offered)) = self.dialled.remove(name.file()).zip(offered) else {
            return Ok(Reach::Absent);
        };
        let ((link, _), key) = (offered.with(control), self.feeds.vacant_key());
        link.control.watch(&self.poller, key).inspect_err(|_| link.close(SENDER))?;
        let feed = self.feeds.vacant_entry().insert(Feed::new(link, name.clone(), terms, notice));
        self.history.last(kept).for_each(|item| feed.push(item, &mut self.pool));
        self.live.push(key);
        Ok(Reach::Connected)
    }
}
