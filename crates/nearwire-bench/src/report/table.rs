//! A table of text, and how a terminal shows it.

use itertools::Itertools;

/// The width of a terminal.
const WIDTH: usize = 100;

#[derive(Default)]
pub struct Table {
    pub title: String,
    /// The first has the columns' titles.
    pub rows: Vec<Vec<String>>,
    /// How many columns are aligned left.
    pub left: usize,
    pub notes: Vec<String>,
    /// Whether a terminal shows it only with `--details`.
    pub is_detail: bool,
    /// Further tables about the same rows.
    pub more: Vec<Table>,
}

impl Table {
    pub fn new(title: &str, header: impl IntoIterator<Item: ToString>) -> Self {
        let header = header.into_iter().map(|cell| cell.to_string()).collect();
        Self { title: title.into(), rows: vec![header], left: 1, ..Self::default() }
    }

    pub fn push(&mut self, label: impl ToString, cells: impl IntoIterator<Item = String>) {
        self.rows.push([label.to_string()].into_iter().chain(cells).collect());
    }

    /// A label that would push its row past the terminal's width gets a line of its own.
    pub fn to_text(&self) -> String {
        let mut rows = self.rows.clone();
        rows.iter_mut().flatten().for_each(|cell| *cell = printable(cell));
        let labels = rows.iter_mut().map(|row| std::mem::take(&mut row[0])).collect_vec();
        let figures = crate::table::layout(&rows, self.left);
        let width = |text: &str| text.chars().count();
        let room = WIDTH.saturating_sub(figures.lines().map(width).max().unwrap_or(0));
        let fitting_widths = labels.iter().map(|label| width(label)).filter(|&it| it <= room);
        let label_width = fitting_widths.max().unwrap_or(0);
        let mut text = wrap(&self.title, "");
        for (label, figures) in labels.iter().zip(figures.lines()) {
            text += &match width(label) <= label_width {
                _ if width(figures) > WIDTH => wrap(&format!("{label}{figures}"), ""),
                true => format!("{label:label_width$}{figures}\n"),
                false => format!("{}{:label_width$}{figures}\n", wrap(label, ""), ""),
            };
        }
        text.extend(self.notes.iter().map(|note| wrap(note, "  ")));
        text
    }
}

/// The text of a cell that may have no value.
pub fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or("-".into())
}

/// A saved run may be anyone's, and its text must not steer a terminal or break an SVG file.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// A paragraph that fits the terminal, with `bullet` before it.
pub fn wrap(text: &str, bullet: &str) -> String {
    let indent = " ".repeat(bullet.len());
    let options = textwrap::Options::new(WIDTH).initial_indent(bullet).subsequent_indent(&indent);
    let options = options.word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&printable(text), options) + "\n"
}
