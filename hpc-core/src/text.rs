//! Text files as people save them, and text as a terminal may be shown it.

use std::{borrow::Cow, io::Read, path::Path};

use crate::{Error, ErrorKind, Memory, Result, files::blocking};

/// Reads a UTF-8 file of at most `max_bytes`, and [`clean`]s it.
pub async fn read_file(path: &Path, max_bytes: u64) -> Result<String> {
    match str::from_utf8(&read_bytes(path, max_bytes).await?) {
        Ok(text) => Ok(clean(text).into_owned()),
        Err(_) => Err(not_utf8(path)),
    }
}

/// Reads a text file in any encoding that has no NUL bytes.
pub(crate) async fn read_bytes(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let (owned, action) = (path.to_owned(), format!("read {}", path.display()));
    let bytes = blocking(move || {
        let mut bytes = Vec::new();
        std::fs::File::open(owned)?.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes).map(|_| bytes)
    });
    let bytes = bytes
        .await
        .map_err(|error| Error::io(&action, &error).with_hint("check the path and its permissions"))?;
    if bytes.len() as u64 > max_bytes {
        let cause = format!("it is over the limit of {}", Memory::bytes(max_bytes));
        let error = Error::new(ErrorKind::Invalid, cause).with_hint("split it, or keep data in other files");
        return Err(error.during(action));
    }
    if bytes.contains(&0) { Err(not_utf8(path)) } else { Ok(bytes) }
}

fn not_utf8(path: &Path) -> Error {
    Error::new(ErrorKind::Invalid, "it is not UTF-8 text")
        .with_hint("save it as UTF-8, not as UTF-16 or Latin-1")
        .during(format!("read {}", path.display()))
}

/// [`clean`] for text in any encoding.
pub(crate) fn clean_bytes(bytes: &[u8]) -> Vec<u8> {
    // Read as Latin-1, each byte is one character, and comes back unchanged.
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let text: String = bytes.iter().copied().map(char::from).collect();
    clean(&text).chars().map(|c| c as u8).collect()
}

/// Drops a byte-order mark, and ends each line with LF alone.
///
/// ```
/// assert_eq!(hpc_core::text::clean("\u{feff}a\r\nb\r\n"), "a\nb\n");
/// ```
pub fn clean(text: &str) -> Cow<'_, str> {
    match text.trim_start_matches('\u{feff}') {
        text if text.contains("\r\n") => text.replace("\r\n", "\n").into(),
        text if text.contains('\r') && !text.contains('\n') => text.replace('\r', "\n").into(),
        text => text.into(),
    }
}

/// One line of someone else's text, with nothing in it that commands a terminal.
///
/// Escape sequences, such as those for colours, are dropped. Other control characters become spaces.
///
/// ```
/// assert_eq!(hpc_core::text::printable("\x1b[31mred\x1b[0m\talert"), "red alert");
/// ```
pub fn printable(text: &str) -> Cow<'_, str> {
    const ESCAPE: char = '\x1b';
    // The others change the direction of the rest of the line.
    let is_control =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_control) {
        return text.into();
    }
    let (mut shown, mut chars) = (String::new(), text.chars().peekable());
    while let Some(c) = chars.next() {
        if c == ESCAPE && chars.next_if_eq(&'[').is_some() {
            while chars.next_if(|c| (' '..='?').contains(c)).is_some() {}
            chars.next_if(|c| ('@'..='~').contains(c));
        } else {
            shown.push(if is_control(c) { ' ' } else { c });
        }
    }
    shown.into()
}

/// The text, or its start and an ellipsis if it has more characters than this.
pub(crate) fn shortened(text: &str, most_chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// Stores a type as a text that its `FromStr` reads, and converts between the two. By default `Display` gives that text.
macro_rules! serde_as_text {
    ($type:ty) => {
        serde_as_text!($type, ToString::to_string);
    };
    ($type:ty, $write:path) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                serializer.serialize_str(&$write(self))
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(
                deserializer: D,
            ) -> std::result::Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }

        impl TryFrom<String> for $type {
            type Error = crate::Error;

            fn try_from(text: String) -> crate::Result<Self> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                $write(&value)
            }
        }
    };
}

pub(crate) use serde_as_text;
