//! Figures and tables for a terminal.

/// A time with three significant digits: `105 ns`, `3.10 µs`.
pub fn time(ns: f64) -> String {
    scaled(ns, &["ns", "µs", "ms", "s"])
}

/// A count with three significant digits: `48.2 M`.
pub fn count(count: f64) -> String {
    scaled(count, &["", "k", "M", "G"]).trim_end().into()
}

/// The [`count`] of things a second, if one takes `ns`.
pub fn rate(ns: f64) -> String {
    count(1e9 / ns)
}

/// Bytes with three significant digits: `1.25 GB`.
pub fn bytes(bytes: f64) -> String {
    scaled(bytes, &["B", "kB", "MB", "GB"])
}

/// A share with two significant digits or more: `0.52%`, `140%`.
pub fn percent(share: f64) -> String {
    let percent = share * 100.0;
    let decimals =
        [9.95, 0.995].iter().filter(|&&bound| percent != 0.0 && percent.abs() < bound).count();
    format!("{percent:.decimals$}%")
}

fn scaled(mut value: f64, units: &[&str; 4]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit < 3 {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", units[unit])
}

/// Lays rows out in columns. The first `left` columns are aligned left, and the others right.
pub fn layout(rows: &[Vec<String>], left: usize) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths: Vec<_> = (0..).map_while(width).map(|width| width.min(200)).collect();
    let mut text = String::new();
    for row in rows {
        let cells = row.iter().enumerate().map(|(column, cell)| {
            let width = widths[column];
            if column < left { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        text += cells.collect::<Vec<_>>().join("  ").trim_end();
        text += "\n";
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_across_units() {
        let times = [8.345, 99.96, 999.4, 999.6, 3100.0, 2.5e12].map(time);
        assert_eq!(times, ["8.35 ns", "100 ns", "999 ns", "1.00 µs", "3.10 µs", "2500 s"]);
        assert_eq!([count(12.0), count(48.24e6)], ["12.0", "48.2 M"]);
    }
}
