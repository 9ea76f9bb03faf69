//! What a token says about itself. Only the server can tell whether that is true.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::Deserialize;

#[derive(Default, Deserialize)]
pub(crate) struct Claims {
    #[cfg(feature = "rest")]
    pub(crate) exp: Option<u64>,
    sun: Option<String>,
    username: Option<String>,
}

impl Claims {
    pub(crate) fn of(token: &str) -> Self {
        let payload = token.split('.').nth(1).and_then(|payload| URL_SAFE_NO_PAD.decode(payload).ok());
        payload.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }

    pub(crate) fn user(self) -> Option<String> {
        self.sun.or(self.username)
    }
}
