//! Tables that fit a terminal, and are whole anywhere else.

use std::{borrow::Cow, fmt::Write, io};

pub(crate) use anstyle::AnsiColor as Colour;
use anstyle::Style;
use hpc_sdk::{Result, text::printable};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const GAP: usize = 2;
const NOTHING: &str = "-";

/// What may become of a column on a terminal that is too narrow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fit {
    Keep,
    /// It may be cut to this width.
    Cut(usize),
    /// As `Cut`, but in the middle, since the names and commands of a sweep differ at their ends.
    CutMiddle(usize),
    /// It may be cut to this width and, if that is not enough, left out.
    Spare(usize),
}

pub(crate) struct Cell {
    text: String,
    width: usize,
    style: Style,
}

impl Cell {
    pub(crate) fn coloured(self, colour: Colour) -> Self {
        Self { style: colour.on_default(), ..self }
    }
}

/// Other people's text must not break a row or command the terminal.
pub(crate) fn cell(text: impl ToString) -> Cell {
    let mut text = text.to_string();
    if let Cow::Owned(safe) = printable(&text) {
        text = safe;
    }
    Cell { width: if text.is_ascii() { text.len() } else { text.width() }, text, style: Style::new() }
}

pub(crate) fn optional(value: Option<impl ToString>) -> Cell {
    value.map_or_else(|| cell(NOTHING), cell)
}

/// A bar of ten marks, filled to this percentage.
pub(crate) fn bar(percent: f64) -> String {
    let filled = (percent / 10.0).round().clamp(0.0, 10.0) as usize;
    format!("[{}{}]", "#".repeat(filled), ".".repeat(10 - filled))
}

/// The text, or as much of its start as fits this width with an ellipsis.
pub(crate) fn cut(text: &str, width: usize) -> Cow<'_, str> {
    if text.width() <= width {
        return text.into();
    }
    let mut used = 1;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    text.chars().take_while(fits).chain(['…']).collect::<String>().into()
}

fn cut_middle(text: &str, width: usize) -> String {
    let start = cut(text, width.div_ceil(2));
    let mut used = start.width();
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    let end: Vec<char> = text.chars().rev().take_while(fits).collect();
    start.chars().chain(end.into_iter().rev()).collect()
}

/// The width and height of the terminal that standard output goes to, if it goes to one.
pub(crate) fn terminal() -> Option<(usize, usize)> {
    terminal_size::terminal_size_of(io::stdout()).map(|(width, height)| (width.0.into(), height.0.into()))
}

pub(crate) fn terminal_width() -> Option<usize> {
    terminal().map(|(width, _)| width)
}

/// Prints text that may have colours, which are dropped where they are not wanted. It says whether anybody still reads.
pub(crate) fn print_styled(text: &str) -> Result<bool> {
    if text.contains('\x1b') {
        return super::write(&mut anstream::stdout(), text.as_bytes());
    }
    super::write(&mut io::stdout(), text.as_bytes())
}

pub(crate) struct Table {
    fits: Vec<Fit>,
    /// Row after row, with the headings first.
    cells: Vec<Cell>,
}

impl Table {
    pub(crate) fn new<const N: usize>(
        columns: [(&str, Fit); N],
        rows: impl IntoIterator<Item = [Cell; N]>,
    ) -> Self {
        let headings = columns.map(|(heading, _)| cell(heading));
        Self {
            fits: columns.map(|(_, fit)| fit).into(),
            cells: [headings].into_iter().chain(rows).flatten().collect(),
        }
    }

    fn column(&self, place: usize) -> impl Iterator<Item = &Cell> {
        self.cells.iter().skip(place).step_by(self.fits.len())
    }

    /// The width of each column, or 0 for one that is left out.
    fn widths(&self, room: Option<usize>) -> Vec<usize> {
        let places = 0..self.fits.len();
        let mut whole: Vec<usize> = places
            .clone()
            .map(|place| self.column(place).map(|cell| cell.width).max().unwrap_or(0))
            .collect();
        let Some(room) = room else { return whole };
        for place in places.clone().filter(|place| self.fits[*place] != Fit::Keep) {
            if self.column(place).skip(1).all(|cell| cell.text == NOTHING) {
                whole[place] = 0;
            }
        }
        let total = |widths: &[usize]| {
            widths.iter().filter(|width| **width > 0).map(|width| width + GAP).sum::<usize>()
        };
        loop {
            let least = |place: usize| match self.fits[place] {
                Fit::Keep => whole[place],
                Fit::Cut(least) | Fit::CutMiddle(least) | Fit::Spare(least) => least.min(whole[place]),
            };
            let mut widths: Vec<usize> = places.clone().map(least).collect();
            let spare =
                places.clone().rfind(|place| matches!(self.fits[*place], Fit::Spare(_)) && whole[*place] > 0);
            if let Some(spare) = spare.filter(|_| total(&widths) > room + GAP) {
                whole[spare] = 0;
                continue;
            }
            // The room that is left goes to the narrowest of the columns that are cut.
            while total(&widths) < room + GAP
                && let Some(place) = places
                    .clone()
                    .filter(|place| widths[*place] < whole[*place])
                    .min_by_key(|place| widths[*place])
            {
                widths[place] += 1;
            }
            // On a very narrow terminal, the last columns go whatever they are.
            while total(&widths) > room + GAP && widths.len() > 1 {
                widths.pop();
            }
            return widths;
        }
    }

    pub(crate) fn render(&self, room: Option<usize>) -> String {
        let (widths, mut text) = (self.widths(room), String::new());
        for row in self.cells.chunks(self.fits.len()) {
            for ((cell, &width), fit) in row.iter().zip(&widths).zip(&self.fits) {
                let shown = match fit {
                    _ if width == 0 => continue,
                    _ if cell.width <= width => cell.text.as_str().into(),
                    Fit::CutMiddle(_) => cut_middle(&cell.text, width).into(),
                    _ => cut(&cell.text, width),
                };
                let used = if cell.width > width { shown.width() } else { cell.width };
                if room.is_some() && !cell.style.is_plain() {
                    let _ = write!(text, "{0}{shown}{0:#}", cell.style);
                } else {
                    text += &shown;
                }
                text.extend(std::iter::repeat_n(' ', width.saturating_sub(used) + GAP));
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }

    pub(crate) fn print(&self) -> Result<()> {
        print_styled(&self.render(terminal_width())).map(drop)
    }
}
