//! Writing text so that bash reads it as text.

use std::{borrow::Cow, fmt::Write};

/// Quotes one word for bash. The text must hold no NUL.
///
/// The result is always a single line, so it can never become an `#SBATCH` or `#BSUB` directive.
///
/// ```
/// use hpc_core::backend::shell::quote;
///
/// assert_eq!(quote("--epochs=3"), "--epochs=3");
/// assert_eq!(quote("$(date)"), "'$(date)'");
/// assert_eq!(quote("a\n#BSUB -x"), r"$'a\n#BSUB -x'");
/// ```
pub fn quote(text: &str) -> Cow<'_, str> {
    if !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-+=/.,:@%".contains(&b)) {
        return text.into();
    }
    if !text.bytes().any(|b| b.is_ascii_control()) {
        return format!("'{}'", text.replace('\'', r"'\''")).into();
    }
    escape(text.as_bytes()).into()
}

/// [`quote`] for text in any encoding.
pub(crate) fn quote_bytes(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| escape(bytes).into(), quote)
}

fn escape(bytes: &[u8]) -> String {
    let mut quoted = String::from("$'");
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\n' => quoted.push_str(r"\n"),
                '\'' | '\\' => quoted.extend(['\\', c]),
                _ if c.is_ascii_control() => _ = write!(quoted, "\\{:03o}", c as u8),
                _ => quoted.push(c),
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(quoted, "\\{byte:03o}");
        }
    }
    quoted + "'"
}

/// The words that run a script: those of its `#!` line, or else bash.
///
/// Naming them, as the kernel would, works where the script's folder is `noexec`.
pub fn interpreter(script: &str) -> Vec<&str> {
    match script.lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim) {
        None | Some("") => vec!["bash"],
        Some(line) => line.splitn(2, [' ', '\t']).map(str::trim).collect(),
    }
}

/// Quotes each word, and joins them with spaces.
pub fn join<S: AsRef<str>>(words: impl IntoIterator<Item = S>) -> String {
    let mut line = String::new();
    for word in words {
        line.push_str(&quote(word.as_ref()));
        line.push(' ');
    }
    line.pop();
    line
}
