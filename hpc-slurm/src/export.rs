//! The value of `--export`.

/// Which of the caller's variables a job gets.
pub(crate) struct Export<'a> {
    pub(crate) takes_all: bool,
    /// With `NIL`, the job does not get the login environment either.
    pub(crate) is_nil: bool,
    /// `NAME` or `NAME=value`.
    pub(crate) entries: Vec<&'a str>,
}

impl<'a> Export<'a> {
    pub(crate) fn parse(list: &'a str) -> Self {
        let mut export = Self { takes_all: false, is_nil: false, entries: Vec::new() };
        let mut quote = None;
        let is_separator = |c: char| {
            match quote {
                Some(open) if c == open => quote = None,
                None if c == '"' || c == '\'' => quote = Some(c),
                _ => {}
            }
            c == ',' && quote.is_none()
        };
        for entry in list.split(is_separator) {
            match &*entry.to_ascii_uppercase() {
                "ALL" => export.takes_all = true,
                "NIL" => export.is_nil = true,
                "NONE" | "" => {}
                _ => export.entries.push(entry),
            }
        }
        export
    }

    /// The entries that give a value.
    pub(crate) fn assignments(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.entries.iter().filter_map(|entry| entry.split_once('='))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_in_quotes_parts_nothing() {
        let export = Export::parse("A='1,2',all,B");
        assert_eq!((export.takes_all, export.entries), (true, vec!["A='1,2'", "B"]));
    }
}
