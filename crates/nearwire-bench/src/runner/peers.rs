//! Finds `nearwire-peers`, the program in `peers/`, whose subjects become further rows.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::results::subject::Subject;

/// The argument for which the program prints its [`Offers`] as JSON.
pub const LIST_OFFERS: &str = "bench-subjects";
const PROGRAM: &str = "nearwire-peers";

/// Subjects, each with the name of the experiment that it is for.
pub type Offers = Vec<(String, Subject)>;

/// What the program offers, which is nothing if it is not there.
pub(crate) fn offers() -> Result<Offers> {
    let Some(program) = find() else { return Ok(Vec::new()) };
    ask(&program).with_context(|| format!("{program:?}"))
}

/// `NEARWIRE_PEERS` names the program, or if it is empty, says to do without. Otherwise it is looked
/// for beside this program, and in the checkout that this program was built in.
fn find() -> Option<PathBuf> {
    if let Some(named) = std::env::var_os("NEARWIRE_PEERS") {
        return (!named.is_empty()).then(|| named.into());
    }
    let own = std::env::current_exe().ok()?;
    let directory = own.parent()?;
    let checkout = directory.ancestors().nth(2).filter(|_| directory.ends_with("target/release"));
    let built = checkout.map(|checkout| checkout.join("peers/target/release").join(PROGRAM));
    [directory.join(PROGRAM)].into_iter().chain(built).find(|path| path.is_file())
}

fn ask(program: &Path) -> Result<Offers> {
    let output = Command::new(program).arg(LIST_OFFERS).stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "it ended with {}", output.status);
    let mut offers: Offers = serde_json::from_slice(&output.stdout)?;
    offers.iter_mut().for_each(|(_, subject)| subject.program = Some(program.into()));
    Ok(offers)
}
