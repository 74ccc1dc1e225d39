//! Saves and loads `run.json`.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::format_1;
use super::run::{Run, VERSION};

/// No more than this is read of a file. A whole `bench all` takes about 10 MB.
const LARGEST_FILE: u64 = 1 << 30;

impl Run {
    /// Reads a saved run of any format version: its `run.json`, or the directory that holds it.
    pub fn load(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join("run.json") } else { path.into() };
        read(&path).with_context(|| format!("cannot read a saved run from {path:?}"))
    }

    /// Writes `run.json` into `directory`.
    pub fn save(&self, directory: &Path) -> Result<()> {
        replace(directory, "run.json", serde_json::to_vec(self)?)
    }
}

fn read(path: &Path) -> Result<Run> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE).read_to_end(&mut bytes)?;
    let text = &nearwire_wire::text::decode(&bytes)?;
    let mut run: Run = match serde_json::from_str::<Header>(text)?.version {
        1 => format_1::parse(text)?,
        VERSION => serde_json::from_str(text)?,
        other => bail!("it has format version {other}, and this release reads up to {VERSION}"),
    };
    run.groups.retain(|group| !group.series.is_empty());
    Ok(run)
}

/// Replaces a file whole, or leaves it as it was.
pub(crate) fn replace(directory: &Path, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
    let (path, partial) = (directory.join(name), directory.join(format!(".{name}.partial")));
    let written = fs::write(&partial, contents).and_then(|()| fs::rename(&partial, &path));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written.with_context(|| format!("cannot write {path:?}"))
}
