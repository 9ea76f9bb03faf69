//! Text files as people save them.

use std::{borrow::Cow, io::Read, path::Path};

use crate::{Error, ErrorKind, Memory, Result, files::blocking};

/// Reads a UTF-8 file of at most `max_bytes`, and [`clean`]s it.
pub async fn read_file(path: &Path, max_bytes: u64) -> Result<String> {
    let (owned, action) = (path.to_owned(), format!("read {}", path.display()));
    let bytes = blocking(move || {
        let mut bytes = Vec::new();
        std::fs::File::open(owned)?.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes).map(|_| bytes)
    });
    let bytes = bytes
        .await
        .map_err(|error| Error::io(&action, &error).with_hint("check the path and its permissions"))?;
    let refuse = |cause: String, hint| Error::new(ErrorKind::Invalid, cause).with_hint(hint).during(&action);
    if bytes.len() as u64 > max_bytes {
        return Err(refuse(
            format!("it is over the limit of {}", Memory::bytes(max_bytes)),
            "split it, or keep data in other files",
        ));
    }
    match std::str::from_utf8(&bytes) {
        Ok(text) if !text.contains('\0') => Ok(clean(text).into_owned()),
        _ => Err(refuse("it is not UTF-8 text".into(), "save it as UTF-8, not as UTF-16 or Latin-1")),
    }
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
