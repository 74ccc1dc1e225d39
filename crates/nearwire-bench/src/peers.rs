//! Finds the program in `peers/`, whose subjects become further rows.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::subject::Subject;

/// The argument for which the peers' program prints what it offers: a JSON list of an experiment's
/// name and a [`Subject`].
pub const OFFER: &str = "bench-subjects";
/// Names the program. Empty means none.
const VARIABLE: &str = "NEARWIRE_PEERS";
const PROGRAM: &str = "nearwire-peers";

#[derive(Default)]
pub(crate) struct Peers(Vec<(String, Subject)>);

impl Peers {
    /// Also gives a note if the program is there and does not work.
    pub fn find() -> (Self, Vec<String>) {
        let Some(program) = program() else { return Default::default() };
        match ask(&program) {
            Ok(peers) => (peers, Vec::new()),
            Err(error) => (
                Self::default(),
                vec![format!("The peers are left out: {program:?}: {error:#}. Build them again.")],
            ),
        }
    }

    pub fn of(&self, experiment: &str) -> Vec<Subject> {
        self.0
            .iter()
            .filter(|(name, _)| name == experiment)
            .map(|(_, subject)| subject.clone())
            .collect()
    }
}

/// It is looked for beside this program, and where the checkout that this one was built in has it.
fn program() -> Option<PathBuf> {
    if let Some(named) = std::env::var_os(VARIABLE) {
        return Some(named.into()).filter(|path: &PathBuf| !path.as_os_str().is_empty());
    }
    let own = std::env::current_exe().ok()?;
    let checkout = own
        .ancestors()
        .nth(3)
        .filter(|_| own.parent().is_some_and(|parent| parent.ends_with("target/release")));
    let built = checkout.map(|checkout| checkout.join("peers/target/release").join(PROGRAM));
    [own.with_file_name(PROGRAM)].into_iter().chain(built).find(|path| path.is_file())
}

fn ask(program: &Path) -> Result<Peers> {
    let output = Command::new(program).arg(OFFER).stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "it ended with {}", output.status);
    let mut offered: Vec<(String, Subject)> = serde_json::from_slice(&output.stdout)?;
    offered.iter_mut().for_each(|(_, subject)| subject.program = Some(program.into()));
    Ok(Peers(offered))
}
