//! Whom slurmrestd takes the caller for. It has no way to ask.

use hpc_core::{Error, ErrorKind, Result};

use super::{SlurmRest, http::socket_in};
use crate::{jwt::Claims, values};

#[derive(Default)]
pub(super) struct User {
    pub(super) name: Option<String>,
    /// With no name, those that it may be. A site chooses which claim of a token names the user.
    candidates: Vec<String>,
}

impl User {
    fn named(name: String) -> Self {
        Self { name: Some(name), candidates: Vec::new() }
    }

    /// Whether a job with this owner may be the caller's. The server may be unable to look a name up.
    pub(super) fn may_be(&self, owner: &str) -> bool {
        match &self.name {
            _ if owner.is_empty() => true,
            Some(name) => name == owner,
            None => self.candidates.is_empty() || self.candidates.iter().any(|name| name == owner),
        }
    }
}

impl SlurmRest {
    pub(super) async fn caller(&self) -> Result<User> {
        if let Some(name) = &self.user {
            return Ok(User::named(name.clone()));
        }
        let Some(token) = &self.token else {
            // A user's own server, on a socket, does know.
            let told = values::owned(&self.server().await?.user);
            let is_true = |name: &String| name != "root" || socket_in(self.url.trim()).is_some();
            return Ok(told.filter(is_true).map(User::named).unwrap_or_default());
        };
        let claims = Claims::of(&token.current().await?);
        match (claims.user(), self.is_bearer) {
            (Some(name), _) => Ok(User::named(name)),
            (None, false) => Ok(User { name: None, candidates: claims.texts() }),
            (None, true) => Err(Error::new(ErrorKind::Config, "the token does not say whose jobs are yours")
                .with_hint("set `user` to your name on the cluster")),
        }
    }
}
