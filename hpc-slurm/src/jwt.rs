//! What a token says about itself. Only the server can tell whether that is true.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::{Map, Value};

pub(crate) struct Claims(Map<String, Value>);

impl Claims {
    pub(crate) fn of(token: &str) -> Self {
        let payload = token.split('.').nth(1).and_then(|payload| URL_SAFE_NO_PAD.decode(payload).ok());
        Self(payload.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
    }

    /// The user, if one of the claims that Slurm reads by default names one.
    pub(crate) fn user(&self) -> Option<String> {
        ["sun", "username"].iter().find_map(|claim| Some(self.0.get(*claim)?.as_str()?.to_owned()))
    }

    /// The value of each claim that is text.
    #[cfg(feature = "rest")]
    pub(crate) fn texts(&self) -> Vec<String> {
        self.0.values().filter_map(Value::as_str).map(Into::into).collect()
    }

    /// When it expires, in seconds since 1970.
    #[cfg(feature = "rest")]
    pub(crate) fn expiry(&self) -> Option<u64> {
        self.0.get("exp")?.as_u64()
    }
}
