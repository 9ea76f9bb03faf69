use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The value of a job's variable. `Debug` never shows it.
///
/// A secret is serialised as `null`. A spec that is read back is refused until the secret is set again.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct EnvValue {
    text: Option<String>,
    is_secret: bool,
}

impl EnvValue {
    /// An ordinary value.
    pub fn plain(text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), is_secret: false }
    }

    /// A value that is never written to a script, a preview or a stored spec.
    pub fn secret(text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), is_secret: true }
    }

    /// Whether it is a secret.
    pub fn is_secret(&self) -> bool {
        self.is_secret
    }

    /// The text, or `None` for a secret that was left out when the spec was stored.
    pub fn expose(&self) -> Option<&str> {
        self.text.as_deref()
    }
}

impl fmt::Debug for EnvValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_secret { "<secret>" } else { "<value>" })
    }
}

impl Serialize for EnvValue {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.expose().filter(|_| !self.is_secret).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for EnvValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Option::deserialize(deserializer).map(|text| Self { is_secret: text.is_none(), text })
    }
}
