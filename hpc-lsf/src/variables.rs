//! The argument of `bsub -env`.

/// Its entries: `all`, `none`, `NAME`, `~NAME` or `NAME=value`. A value with a comma is in single quotes.
pub(crate) fn entries(list: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let is_separator = move |c: char| {
        is_quoted ^= c == '\'';
        c == ',' && !is_quoted
    };
    list.split(is_separator).map(str::trim).filter(|entry| !entry.is_empty())
}

/// The same list, made to pass these variables on too.
pub(crate) fn with_names<'a>(list: &'a str, names: impl Iterator<Item = &'a str>) -> String {
    let mut names = names.peekable();
    if names.peek().is_none() || entries(list).any(|entry| entry.eq_ignore_ascii_case("all")) {
        return list.to_owned();
    }
    let own = entries(list).filter(|entry| !entry.eq_ignore_ascii_case("none"));
    own.chain(names).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_leaves_variables_out_gets_ours() {
        for (list, expected) in [("all, ~B", "all, ~B"), ("none", "X"), ("A='1,all', B", "A='1,all', B, X")] {
            assert_eq!(with_names(list, ["X"].into_iter()), expected);
        }
    }
}
