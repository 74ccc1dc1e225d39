//! The node that a process's services belong to.

use anyhow::{Context, Result};
use iceoryx2::prelude::*;

/// Its files go into the round's directory, or are named after it, so that they are removed.
pub fn create() -> Result<Node<ipc::Service>> {
    set_log_level(LogLevel::Error);
    let (mut config, directory) = (Config::default(), std::env::temp_dir());
    let name = directory.file_name().context("the temporary directory has no name")?;
    config.global.set_root_path(&Path::new(directory.as_os_str().as_encoded_bytes())?);
    config.global.prefix = FileName::new(name.as_encoded_bytes())?;
    let builder = NodeBuilder::new().config(&config);
    Ok(builder.signal_handling_mode(SignalHandlingMode::Disabled).create()?)
}
