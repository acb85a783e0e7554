//! Results go to standard output, and all else to standard error.

use std::io::{self, BufWriter, Write};

use clap::ValueEnum;
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::bar;

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Wide,
    Json,
    Yaml,
}

impl Format {
    /// `print` shows it to a person.
    pub fn show(
        self,
        value: &impl Serialize,
        print: impl FnOnce() -> io::Result<()>,
    ) -> anyhow::Result<()> {
        match self {
            Self::Table | Self::Wide => print()?,
            Self::Json => json(value)?,
            Self::Yaml => io::stdout().write_all(serde_saphyr::to_string(value)?.as_bytes())?,
        }
        Ok(())
    }

    /// How many items of a list to show.
    pub fn most(self, usually: usize) -> usize {
        if self == Self::Wide { usize::MAX } else { usually }
    }
}

/// Names come from users' files, and must not be able to steer a terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

pub fn remark(text: &str) {
    // With standard error closed, there is nowhere left to report it.
    let _ = writeln!(io::stderr(), "aliquot: {}", printable(text));
}

pub fn lines<T: AsRef<str>>(lines: impl IntoIterator<Item = T>) -> io::Result<()> {
    let has_colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let mut out = BufWriter::new(io::stdout().lock());
    for line in lines {
        let line = printable(line.as_ref().trim_end());
        writeln!(out, "{}", if has_colour { bar::paint(&line) } else { line })?;
    }
    out.flush()
}

fn json(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

/// With no borders, like kubectl's.
pub fn table(
    header: impl IntoIterator<Item = impl ToString>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> io::Result<()> {
    let mut table = Table::new();
    let rows =
        rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>());
    table
        .load_style(presets::NOTHING)
        .set_header(header.into_iter().map(|name| name.to_string()))
        .add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    lines(table.lines())
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
