use std::{fmt, str::FromStr, sync::Arc};

use serde_json::Value;

use crate::{Error, JobRecord, Result, text::serde_as_text};

/// The mark on one submission, by which it is found again: `hpc:LABEL:RUN:NUMBER`.
///
/// The label is the caller's, and the run stands for one [`Client`](crate::Client).
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(Arc<str>);

const PREFIX: &str = "hpc:";

impl Tag {
    pub(crate) fn new(label: &str, run: &str, number: u64) -> Self {
        Self(format!("{PREFIX}{label}:{run}:{number}").into())
    }

    /// The tag of a job, from its comment, its name or wherever else it is known from.
    pub fn of(record: &JobRecord) -> Option<Self> {
        let written = record.comment.iter().chain(&record.name).find_map(|text| Self::within(text));
        written.or_else(|| record.tag.clone())
    }

    /// The first tag in a text, whatever a site has put before or after it.
    ///
    /// ```
    /// let tag = hpc_core::Tag::within("billed,hpc:sweep:4f2a:7:2027").unwrap();
    /// assert_eq!((tag.to_string().as_str(), tag.label()), ("hpc:sweep:4f2a:7", "sweep"));
    /// ```
    pub fn within(text: &str) -> Option<Self> {
        text.match_indices(PREFIX).find_map(|(at, _)| {
            let mut parts = text[at + PREFIX.len()..].splitn(3, ':');
            let (label, run, rest) = (parts.next()?, parts.next()?, parts.next()?);
            let number = rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
            (is_label(label) && is_label(run)).then(|| Self::new(label, run, number))
        })
    }

    /// As it is written on a job. The last colon keeps digits that a site appends out of the number.
    pub(crate) fn closed(&self) -> String {
        format!("{self}:")
    }

    /// A caller's comment with this tag in it. Sites read comments that are JSON, so those stay JSON.
    pub(crate) fn added_to(&self, comment: &str) -> String {
        let (start, addition, end) = match serde_json::from_str(comment) {
            Ok(Value::Object(_)) => ('{', format!(r#""hpc":"{self}""#), '}'),
            Ok(Value::Array(_)) => ('[', format!(r#""{self}""#), ']'),
            _ => return format!("{comment} {}", self.closed()),
        };
        let open = comment.trim_end().strip_suffix(end).unwrap_or(comment).trim_end();
        let comma = if open.ends_with(start) { "" } else { "," };
        format!("{open}{comma}{addition}{end}")
    }

    fn part(&self, place: usize) -> &str {
        self.0.split(':').nth(place).unwrap_or_default()
    }

    /// The label of the client that made the submission.
    pub fn label(&self) -> &str {
        self.part(1)
    }

    pub(crate) fn run(&self) -> &str {
        self.part(2)
    }

    pub(crate) fn number(&self) -> &str {
        self.part(3)
    }
}

pub(crate) const LABEL_HINT: &str = "use up to 64 letters, digits and _.-";

/// The parts of a tag become parts of paths, and come back from other people's jobs.
pub(crate) fn is_label(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
}

impl FromStr for Tag {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.strip_suffix(':').unwrap_or(text);
        match text.strip_prefix(PREFIX) {
            Some(parts) if parts.split(':').count() == 3 && parts.split(':').all(is_label) => {
                Ok(Self(text.into()))
            }
            _ => Err(Error::invalid("tag", format!("{text:?} is not a tag"))
                .with_hint("a tag looks like hpc:LABEL:RUN:NUMBER")),
        }
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(Tag);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{JobId, JobState};

    #[test]
    fn a_comment_keeps_its_form_and_gives_the_tag_back() {
        let tag = Tag::new("a", "b", 1);
        for (own, expected) in [
            ("my run", "my run hpc:a:b:1:"),
            (r#"{"n": {"m": 1}} "#, r#"{"n": {"m": 1},"hpc":"hpc:a:b:1"}"#),
            ("{ }", r#"{"hpc":"hpc:a:b:1"}"#),
            ("[[1]]", r#"[[1],"hpc:a:b:1"]"#),
            ("{not json}", "{not json} hpc:a:b:1:"),
        ] {
            assert_eq!(tag.added_to(own), expected);
            // Accounting turns double quotes into backticks.
            for comment in [expected.to_owned(), expected.replace('"', "`")] {
                let record =
                    JobRecord { comment: Some(comment), ..JobRecord::new(JobId::new(1), JobState::Held) };
                assert_eq!(Tag::of(&record), Some(tag.clone()));
            }
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::prelude::ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_tag_is_found_among_a_sites_additions(before in "(hpc:|[_ ,;=é]|x){0,4}", after in "[a-z0-9_.:; é-]{0,8}", number: u64) {
            let tag = Tag::new("a.b", "c", number);
            proptest::prop_assert_eq!(Tag::within(&format!("{before}{}{after}", tag.closed())), Some(tag));
        }
    }
}
