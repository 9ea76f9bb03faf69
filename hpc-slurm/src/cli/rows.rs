//! Columns that no text in them can break.
//!
//! Slurm prints names, comments and paths unescaped, newlines included. So each field is ended by a mark
//! that nobody can have guessed, and rows are found by counting fields.

pub(super) struct Mark(pub(super) String);

impl Mark {
    pub(super) fn new() -> Self {
        Self(format!("|{}|", &uuid::Uuid::new_v4().simple().to_string()[..8]))
    }

    /// The value for `-O`. A field with no width is never cut.
    pub(super) fn format(&self, fields: &[&str]) -> String {
        fields.iter().map(|field| format!("{field}:{}", self.0)).collect::<Vec<_>>().join(",")
    }

    /// Calls `each` for every row, with the cluster that the last heading named. Gives what cannot be read.
    ///
    /// The row of titles, which starts with `title`, shows that a text with no other row is an empty listing with a
    /// site's notices around it, and not one in some other format.
    pub(super) fn rows<'a, const N: usize>(
        &self,
        text: &'a str,
        title: &str,
        mut each: impl FnMut([&'a str; N], Option<&'a str>),
    ) -> Option<&'a str> {
        let (mut rest, mut cluster) = (text, None);
        let mut ends = text.match_indices(&self.0).map(|(at, _)| at);
        let mut start = 0;
        loop {
            let mut row = [""; N];
            for field in &mut row {
                let Some(end) = ends.next() else {
                    let is_whole = if start == 0 { rest.trim().is_empty() } else { !rest.contains(&self.0) };
                    return (!is_whole).then_some(rest.trim());
                };
                *field = &text[start..end];
                start = end + self.0.len();
            }
            rest = &text[start..];
            // The first field is never free text, so whatever lines come before it are headings or a banner.
            let (before, first) = row[0].rsplit_once('\n').unwrap_or(("", row[0]));
            cluster = before.lines().rev().find_map(|line| line.strip_prefix("CLUSTER: ")).or(cluster);
            row[0] = first;
            if !first.eq_ignore_ascii_case(title) {
                each(row, cluster);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_row_that_was_cut_off_is_left_over() {
        let mark = Mark("|x|".into());
        assert_eq!(mark.rows::<2>("1|x|a|x|\n2|x|", "ID", |_, _| {}), Some("2|x|"));
    }

    #[test]
    fn notices_are_passed_over_but_another_format_is_not() {
        let (mark, mut count) = (Mark("|x|".into()), 0);
        for text in ["2 days to go\nID|x|N|x|\nBye\n", "Hi\nID|x|N|x|\n1|x|a|x|\n3 jobs left\n"] {
            assert_eq!(mark.rows::<2>(text, "ID", |_, _| count += 1), None);
        }
        assert_eq!((count, mark.rows::<2>("1 RUNNING\n", "ID", |_, _| {})), (1, Some("1 RUNNING")));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn any_name_stays_in_its_field(names in prop::collection::vec("(\\||\n|CLUSTER: x|\\PC){0,12}", 0..6)) {
            let mark = Mark::new();
            let text: String = names.iter().map(|name| format!("7{0}{name}{0}\n", mark.0)).collect();
            let mut read = Vec::new();
            prop_assert_eq!(mark.rows(&text, "ID", |[id, name], cluster| read.push((id, name, cluster))), None);
            prop_assert_eq!(read, names.iter().map(|name| ("7", name.as_str(), None)).collect::<Vec<_>>());
        }
    }
}
