//! Memory as a bar of text, which reads the same with no colour.

use aliquot_model::Mib;
use anstyle::{AnsiColor, Style};

const CELLS: u64 = 16;

const USED: &str = "█";
const BOOKED: &str = "▒";
pub const FREE: &str = "·";

/// Anything at all takes a cell, so a card in use never looks idle.
pub fn bar(used: Option<Mib>, booked: Mib, all: Mib) -> String {
    let cells = |part: Mib| part.min(all).0.saturating_mul(CELLS).div_ceil(all.0.max(1));
    let (used, booked) = (cells(used.unwrap_or_default()), cells(booked));
    (0..CELLS)
        .map(|at| {
            if at < used {
                USED
            } else if at < booked {
                BOOKED
            } else {
                FREE
            }
        })
        .collect()
}

/// Colours the bars in a line that is already laid out.
pub fn paint(line: &str) -> String {
    let styles: [(_, Style); 2] =
        [(USED, AnsiColor::Green.on_default()), (BOOKED, AnsiColor::Cyan.on_default())];
    styles.iter().fold(line.to_owned(), |line, (cell, style)| {
        line.replace(cell, &format!("{style}{cell}{style:#}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_keeps_its_length_and_shows_the_smallest_share() {
        let of = |used, booked, all| bar(Some(Mib(used)), Mib(booked), Mib(all));
        assert_eq!(of(4000, 8000, 16000), "████▒▒▒▒········");
        assert_eq!(of(0, 1, 16000), "▒···············");
        assert_eq!(of(2000, 0, 16000), "██··············");
        assert_eq!(of(0, 48000, 16000), "▒".repeat(16));
        assert_eq!(of(0, 0, 0), "·".repeat(16));
    }
}
