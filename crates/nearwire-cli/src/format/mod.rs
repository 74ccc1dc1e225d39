//! Turning a message into what `recv`, `sub` and `call` print.

mod escape;
mod json;
mod summary;
mod table;
mod terminal;

use std::io::{self, IsTerminal};

use nearwire::Message;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    /// The bytes as they are; on a terminal, with control characters escaped
    #[default]
    Text,
    /// Two hexadecimal digits for each byte
    Hex,
    /// An object with the tag, the origin, the count missed and the payload
    Json,
    /// An array's shape and type, a table's columns, or the size
    Summary,
}

#[derive(Default, clap::Args)]
pub struct Style {
    /// How to print each message
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// Print no newline after each message
    #[arg(long)]
    pub raw: bool,
}

pub struct Formatter {
    format: Format,
    is_terminal: bool,
    text: String,
}

impl Formatter {
    /// A formatter for standard output.
    pub fn new(style: &Style) -> Self {
        Self { format: style.format, is_terminal: io::stdout().is_terminal(), text: String::new() }
    }

    #[inline]
    pub fn format<'a>(&'a mut self, message: &'a Message) -> &'a [u8] {
        self.text = match self.format {
            Format::Text if !self.is_terminal => return message,
            Format::Text => terminal::show(message),
            Format::Hex => hex::encode(message),
            Format::Json => json::line(message),
            Format::Summary => summary::line(message),
        };
        self.text.as_bytes()
    }
}
