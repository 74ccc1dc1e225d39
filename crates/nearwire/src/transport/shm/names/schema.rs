//! Where the owner of a name shows its `?schema`: as the target of the symbolic link `NAME.schema`.
//!
//! A link is made and read in one step each, so nobody sees half of it. In a sticky directory each
//! user has a link of its own, since nobody could remove one that another user's killed process left.

use std::path::PathBuf;

use rustix::fs;
use rustix::io::Errno;
use rustix::process::geteuid;

use super::directory::in_the_way;
use super::name::Name;
use crate::error::{Doing, Error, Result};

/// What the link's target starts with, so that it leads nowhere and tells the link from a user's.
const PREFIX: &str = "nearwire-schema:";

fn path(name: &Name, owner: u32) -> PathBuf {
    if name.is_sticky() { name.path(&format!("schema-{owner:x}")) } else { name.path("schema") }
}

fn read(name: &Name, owner: u32) -> Option<String> {
    let target = fs::readlink(path(name, owner), Vec::new()).ok()?;
    Some(target.to_string_lossy().strip_prefix(PREFIX)?.into())
}

/// Shows `schema`, or with `None` that there is none, in place of what an earlier owner showed.
pub fn show(name: &Name, schema: Option<&str>) -> Result<()> {
    let owner = geteuid().as_raw();
    let (shown, path) = (read(name, owner), path(name, owner));
    if shown.as_deref() == schema {
        return Ok(());
    }
    if shown.is_some() {
        fs::unlink(&path).doing(format_args!("remove {path:?}"))?;
    }
    match schema.map(|schema| fs::symlink(format!("{PREFIX}{schema}"), &path)) {
        Some(Err(Errno::EXIST)) => Err(in_the_way(&path)),
        made => made.unwrap_or(Ok(())).doing(format_args!("create {path:?}")),
    }
}

/// Fails if the name's owner, which runs as the user `owner` and is called `role` in the error, shows
/// a schema other than `ours`.
pub fn compare(name: &Name, owner: u32, role: &str, ours: &str) -> Result<()> {
    match read(name, owner) {
        Some(theirs) if theirs != ours => Err(Error::other_schema(ours, role, &theirs)),
        _ => Ok(()),
    }
}
