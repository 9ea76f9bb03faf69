//! Compact lists of host names, such as `gpu[01-04,07],login`.

use std::fmt::Write;

use crate::{Error, ErrorKind, Result};

/// The most names that a list may stand for, several times the largest cluster.
pub const MAX_HOSTS: usize = 1_000_000;

const MAX_NAME_BYTES: usize = 255;

/// The names that a list stands for, in its order.
///
/// ```
/// use hpc_core::hostlist::expand;
///
/// assert_eq!(expand("n[08-10],login")?, ["n08", "n09", "n10", "login"]);
/// assert!(expand("n[1-999999999]").is_err());
/// # Ok::<(), hpc_core::Error>(())
/// ```
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for pattern in split_outside_brackets(list).map(str::trim).filter(|pattern| !pattern.is_empty()) {
        hosts.extend(expand_pattern(pattern, MAX_HOSTS.saturating_sub(hosts.len())).map_err(|cause| {
            let shown: String = pattern.chars().take(80).collect();
            Error::new(ErrorKind::Invalid, format!("host list {shown:?} {cause}"))
                .with_hint("write names or ranges, such as gpu[01-04],login")
        })?);
    }
    Ok(hosts)
}

/// Splits at the commas that are outside `[]` and `()`.
pub fn split_outside_brackets(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0usize;
    list.split(move |c| {
        match c {
            '[' | '(' => depth += 1,
            ']' | ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        c == ',' && depth == 0
    })
}

fn expand_pattern(pattern: &str, room: usize) -> Result<Vec<String>, String> {
    let malformed = || "is malformed".to_owned();
    let mut parts = Vec::new();
    let (mut rest, mut count, mut length) = (pattern, 1u64, 0);
    while let Some((text, after)) = rest.split_once('[') {
        let (inside, after) = after.split_once(']').ok_or_else(malformed)?;
        let ranges: Vec<_> = inside.split(',').map(range).collect::<Option<_>>().ok_or_else(malformed)?;
        count = count.saturating_mul(ranges.iter().map(|(low, high, _)| u64::from(high - low) + 1).sum());
        length += text.len() + ranges.iter().map(|range| range.2).max().unwrap_or(0);
        parts.push((text, ranges));
        rest = after;
    }
    let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    if !is_plain(rest) || !parts.iter().all(|part| is_plain(part.0)) || length + rest.len() > MAX_NAME_BYTES {
        return Err(malformed());
    }
    if count > room as u64 {
        return Err(format!("names more than {MAX_HOSTS} hosts"));
    }
    let mut names = vec![String::new()];
    for (text, ranges) in &parts {
        let numbers = || ranges.iter().flat_map(|&(low, high, width)| (low..=high).map(move |n| (n, width)));
        names = names
            .iter()
            .flat_map(|start| numbers().map(move |(n, width)| format!("{start}{text}{n:0width$}")))
            .collect();
    }
    names.iter_mut().for_each(|name| name.push_str(rest));
    Ok(names)
}

fn range(text: &str) -> Option<(u32, u32, usize)> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    Some((low.parse().ok()?, high.parse().ok()?, low.len())).filter(|(low, high, _)| low <= high)
}

/// The compact form of a set of names, sorted.
///
/// ```
/// assert_eq!(hpc_core::hostlist::fold(["n02", "login", "n01", "n04"]), "login,n[01-02,04]");
/// ```
pub fn fold<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let names: Vec<S> = names.into_iter().collect();
    let mut split: Vec<(&str, usize, u32)> = names.iter().map(|name| split_name(name.as_ref())).collect();
    split.sort_unstable();
    split.dedup();
    let mut list = String::new();
    for group in split.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
        let (prefix, width, first) = group[0];
        let runs = group.chunk_by(|a, b| a.2 + 1 == b.2).map(|run| match run {
            [first, .., last] => format!("{:0width$}-{:0width$}", first.2, last.2),
            _ => format!("{:0width$}", run[0].2),
        });
        let _ = match group.len() {
            _ if width == 0 => write!(list, "{prefix},"),
            1 => write!(list, "{prefix}{first:0width$},"),
            _ => write!(list, "{prefix}[{}],", runs.collect::<Vec<_>>().join(",")),
        };
    }
    list.pop();
    list
}

fn split_name(name: &str) -> (&str, usize, u32) {
    let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    digits.parse().map_or((name, 0, 0), |number| (prefix, digits.len(), number))
}
