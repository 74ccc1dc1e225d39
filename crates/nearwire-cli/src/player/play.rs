//! Publishes the messages of a recording.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use nearwire::Publisher;
use nearwire::Scheme;
use nearwire::embed::forwarding::Destination;
use nearwire::embed::interruptible;
use nearwire_wire::units::{counted, format_count};

use super::pace::Pace;
use super::pass::{Faults, Item, Place, pass};
use super::routes::Routes;
use crate::progress::Progress;
use crate::recording::contents::Contents;
use crate::stop;

const COUNT_SUBSCRIBERS_EVERY: Duration = Duration::from_millis(5);

/// Dropping it aborts its publishers, so that no subscriber takes a part of a replay for the whole.
pub struct Player {
    publishers: Vec<Publisher>,
    of_channel: BTreeMap<u16, usize>,
    pace: Pace,
    pub sent: u64,
}

impl Player {
    pub fn open(routes: Routes, pace: Pace) -> Result<Self> {
        nearwire_net::raise_descriptor_limit();
        let Routes { addresses, of_channel, .. } = routes;
        let mut player = Self { publishers: Vec::new(), of_channel, pace, sent: 0 };
        for mut address in addresses {
            if address.scheme() == Scheme::Nats {
                // As from a bridge, long messages go in pieces.
                address = Destination::new(address)?.address().clone();
            }
            player.publishers.push(stop::during(|| Publisher::open(address))?);
        }
        Ok(player)
    }

    /// Waits until the topics have `wanted` subscribers together.
    pub fn wait_for_subscribers(&mut self, wanted: usize, progress: &mut Progress) -> Result<()> {
        while wanted > 0 && !self.publishers.is_empty() {
            let counts = self.publishers.iter_mut().map(|it| stop::during(|| it.subscribers()));
            let found = counts.sum::<Result<usize>>()?;
            if found >= wanted {
                break;
            }
            progress.show(|| format!("waiting for subscribers: {found} of {wanted}"));
            std::thread::sleep(COUNT_SUBSCRIBERS_EVERY);
            stop::check()?;
        }
        Ok(())
    }

    /// Plays the recording once.
    pub fn play(&mut self, contents: &Contents, progress: &mut Progress) -> Result<Faults> {
        self.pace.rewind();
        pass(contents, progress, |item, Place { header, share, progress }| {
            let Item::Message { tag, payload } = item else { return Ok(()) };
            let mut show = |left| progress.show(|| progress_line(share, self.sent, left));
            show(Duration::ZERO);
            self.pace.wait_for(header.log_time, show)?;
            let publisher = &mut self.publishers[self.of_channel[&header.channel_id]];
            stop::during(|| publisher.send_tagged(tag, payload))?;
            self.sent += 1;
            Ok(())
        })
    }

    pub fn close(mut self) -> Result<()> {
        for publisher in &mut self.publishers {
            stop::during(|| publisher.flush())?;
        }
        stop::check()?;
        while let Some(publisher) = self.publishers.pop() {
            publisher.close()?;
        }
        Ok(())
    }
}

impl Drop for Player {
    fn drop(&mut self) {
        for publisher in self.publishers.drain(..) {
            interruptible(stop::is_requested, || publisher.abort());
        }
    }
}

/// `left` is the time until the next message.
fn progress_line(share: f64, sent: u64, left: Duration) -> String {
    let line = format!("replaying: {:.0}% read, {} sent", share * 100.0, counted(sent, "message"));
    match left.as_secs() {
        0 => line,
        seconds => format!("{line}, the next in {} s", format_count(seconds)),
    }
}
