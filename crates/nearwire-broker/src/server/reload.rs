//! Gives a running broker new settings, and tells which of them it cannot take.

use std::io;
use std::sync::mpsc;

use super::mailbox::{Letter, Mailer};
use crate::config::Config;

/// Changes a broker's settings from any thread.
#[derive(Clone)]
pub struct Reloader {
    pub(super) mailer: Mailer,
    /// The settings that it started with.
    pub(super) first: Config,
}

impl Reloader {
    /// Returns once the limits, the credentials and the certificate are in force. It gives the names
    /// of the other settings that differ, which only a restart applies. After an error, nothing has
    /// changed.
    pub fn reload(&self, config: Config) -> io::Result<Vec<&'static str>> {
        config.validate()?;
        let first = &self.first;
        let sorted_frames = |config: &Config| {
            let mut frames = config.frames.clone();
            frames.sort();
            frames
        };
        let differences = [
            ("nats", config.nats != first.nats),
            ("frames", sorted_frames(&config) != sorted_frames(first)),
            ("metrics", config.metrics != first.metrics),
            ("io", config.io != first.io),
            ("turning TLS on", config.certificate.is_some() && first.certificate.is_none()),
            ("turning TLS off", config.certificate.is_none() && first.certificate.is_some()),
        ];
        let tls = config.tls()?;
        let Config { limits, credentials, .. } = config;
        let (done, applied) = mpsc::channel();
        self.mailer.send(Letter::Reload { limits, credentials, tls, done });
        applied.recv().map_err(|_| io::Error::other("the broker has stopped"))??;
        Ok(differences.into_iter().filter(|&(_, differs)| differs).map(|(name, _)| name).collect())
    }
}
