//! Numbered messages over a connection, in phases. The follower answers the last message of each
//! phase, so that both sides start the next one together.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::connection::Connection;
use super::payload::Payload;
use crate::results::job::Job;

/// On a lossy connection, the last message of a phase is repeated this often until it is answered.
const REPEAT: Duration = Duration::from_millis(1);

pub struct Exchange<C> {
    connection: C,
    pub payload: Payload,
    /// Whether every message is answered.
    echoes: bool,
    /// Whether gaps in the numbers are allowed.
    lossy: bool,
}

impl<C: Connection> Exchange<C> {
    pub fn lead(job: &Job, connection: C, echoes: bool) -> Result<Self> {
        let lossy = connection.is_lossy() && !echoes;
        Ok(Self { connection, payload: Payload::seeded(job.size)?, echoes, lossy })
    }

    pub fn follow(job: &Job, connection: C, echoes: bool) -> Result<Self> {
        let lossy = connection.is_lossy() && !echoes;
        let payload = if C::COPIES { Payload::blank(job.size) } else { Payload::seeded(job.size) };
        Ok(Self { connection, payload: payload?, echoes, lossy })
    }

    pub fn with_stamps(self) -> Self {
        Self { payload: self.payload.with_stamp(), ..self }
    }

    /// Sends a message that is not the last of its phase. `sent` runs while it is on its way.
    #[inline(always)]
    pub fn send(&mut self, sent: &mut impl FnMut()) -> Result<()> {
        self.connection.send(self.payload.mark(false))?;
        sent();
        if self.echoes {
            self.connection.recv(self.payload.bytes_mut())?;
            self.payload.expect()?;
        }
        self.payload.advance(false);
        Ok(())
    }

    /// Sends the last message of a phase, and waits for its answer.
    pub fn finish(&mut self, mut sent: impl FnMut()) -> Result<()> {
        self.connection.send(self.payload.mark(true))?;
        sent();
        if !self.lossy {
            self.connection.recv(self.payload.bytes_mut())?;
        }
        while self.lossy && !self.connection.recv_within(self.payload.bytes_mut(), REPEAT)? {
            self.connection.send(self.payload.mark(true))?;
        }
        if !self.payload.expect()? {
            bail!("the wrong message was answered");
        }
        self.payload.advance(true);
        Ok(())
    }

    /// Sends batches until the time is up, ends the phase, and gives the number of messages.
    #[inline(never)]
    pub fn lead_phase(
        &mut self,
        duration: Duration,
        batch: u64,
        mut sent: impl FnMut(),
    ) -> Result<u64> {
        let (start, mut count) = (Instant::now(), 1);
        while count == 1 || start.elapsed() < duration {
            (0..batch).try_for_each(|_| self.send(&mut sent))?;
            count += batch;
        }
        self.finish(sent).map(|()| count)
    }

    /// Waits for the follower and warms up. It gives the size of a batch that takes about a 32nd of
    /// `duration`, so that reading the clock between batches costs nothing.
    pub fn warm_up(&mut self, duration: Duration) -> Result<u64> {
        self.connection.prepare(true)?;
        self.finish(|| ())?;
        Ok(self.lead_phase(duration / 4, 1, || ())? / 8 + 1)
    }

    /// The follower's side of [`warm_up`](Self::warm_up), which checks every byte of every message.
    pub fn follow_warm_up(&mut self) -> Result<()> {
        self.connection.prepare(false)?;
        (0..2).try_for_each(|_| self.follow_phase(Payload::verify).map(drop))
    }

    /// Shows each message of a phase to `each`, and gives their number.
    #[inline(never)]
    pub fn follow_phase(&mut self, mut each: impl FnMut(&Payload) -> Result<()>) -> Result<u64> {
        let mut count = 0;
        loop {
            self.connection.recv(self.payload.bytes_mut())?;
            if self.lossy && !self.payload.catch_up() {
                continue;
            }
            let last = self.payload.expect()?;
            each(&self.payload)?;
            if last || self.echoes {
                self.connection.send(self.payload.bytes())?;
            }
            self.payload.advance(last);
            count += 1;
            if last {
                return Ok(count);
            }
        }
    }

    /// Tells the follower that it may exit. It waits for this, because some subjects lose a message
    /// whose sender exits before it is read.
    pub fn dismiss(&mut self) -> Result<()> {
        self.connection.send(self.payload.mark(true))?;
        self.payload.verify()
    }

    /// The follower's side of [`dismiss`](Self::dismiss).
    pub fn leave(mut self) -> Result<()> {
        self.payload.verify()?;
        self.connection.recv(self.payload.bytes_mut())?;
        while self.lossy && !self.payload.catch_up() {
            self.connection.recv(self.payload.bytes_mut())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    /// Loses the sends that `loses` picks, counted from 1.
    struct Lossy {
        tx: mpsc::Sender<Vec<u8>>,
        rx: mpsc::Receiver<Vec<u8>>,
        sent: u32,
        loses: fn(u32) -> bool,
    }

    impl Connection for Lossy {
        fn open(_: &Job, _: bool) -> Result<Self> {
            bail!("the test makes both sides")
        }

        fn is_lossy(&self) -> bool {
            true
        }

        fn send(&mut self, message: &[u8]) -> Result<()> {
            self.sent += 1;
            if !(self.loses)(self.sent) {
                self.tx.send(message.into())?;
            }
            Ok(())
        }

        fn recv(&mut self, into: &mut [u8]) -> Result<()> {
            into.copy_from_slice(&self.rx.recv()?);
            Ok(())
        }

        fn recv_within(&mut self, into: &mut [u8], timeout: Duration) -> Result<bool> {
            Ok(self.rx.recv_timeout(timeout).map(|message| into.copy_from_slice(&message)).is_ok())
        }
    }

    #[test]
    fn lost_messages_are_counted_and_a_lost_last_one_hangs_nothing() {
        let ((out, their_in), (their_out, back)) = (mpsc::channel(), mpsc::channel());
        let job = Job { size: 16, ..Job::default() };
        let ours = Lossy { tx: out, rx: back, sent: 0, loses: |sent| [3, 6, 9].contains(&sent) };
        let theirs = Lossy { tx: their_out, rx: their_in, sent: 0, loses: |_| false };
        let mut leader = Exchange::lead(&job, ours, false).unwrap();
        let mut follower = Exchange::follow(&job, theirs, false).unwrap();
        let counts = std::thread::spawn(move || {
            ([(); 2].map(|()| follower.follow_phase(Payload::verify).unwrap()), follower)
        });
        for _ in 0..2 {
            (0..8).for_each(|_| leader.send(&mut || ()).unwrap());
            leader.finish(|| ()).unwrap();
        }
        assert_eq!(counts.join().unwrap().0, [7, 9]);
    }
}
