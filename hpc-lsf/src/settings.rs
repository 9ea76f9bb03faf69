//! The version, and the site's settings that change what a request means.

use std::collections::HashMap;

use hpc_core::{ErrorKind, Result};

use crate::Lsf;

#[derive(Debug, Default)]
pub(crate) struct Settings {
    pub(crate) version: Option<String>,
    pub(crate) cluster: Option<String>,
    pub(crate) has_conf: bool,
    values: HashMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GpuSyntax {
    /// Resources such as `ngpus_excl_p`.
    Legacy,
    /// `-gpu` with `num`, `mode`, `mps` and `j_exclusive` alone.
    Basic,
    Extended,
}

impl Settings {
    pub(crate) fn read(lsid: &str, parameters: &str, conf: &str) -> Self {
        let first = lsid.lines().find(|line| line.contains("LSF")).unwrap_or_default();
        let version = first
            .split([' ', ','])
            .find(|word| word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.'));
        let pairs =
            parameters.lines().chain(conf.lines()).filter_map(|line| line.split('#').next()?.split_once('='));
        Self {
            version: version.map(Into::into),
            cluster: lsid
                .lines()
                .find_map(|line| line.strip_prefix("My cluster name is"))
                .map(|name| name.trim().to_owned()),
            has_conf: !conf.trim().is_empty(),
            values: pairs
                .map(|(name, value)| (name.trim().to_owned(), value.trim().trim_matches('"').to_owned()))
                .collect(),
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(crate) fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok().filter(|number| *number > 0)
    }

    pub(crate) fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value.starts_with(['y', 'Y']))
    }

    /// Whether this is 10.1 with at least this Fix Pack. An unknown version counts as current.
    pub(crate) fn has_fix_pack(&self, least: u32) -> bool {
        self.version.as_ref().is_none_or(|version| {
            version.split('.').map(|part| part.parse().unwrap_or(0)).ge([10, 1, 0, least])
        })
    }

    pub(crate) fn reserves_per_task(&self) -> bool {
        self.is_on("RESOURCE_RESERVE_PER_TASK") || self.is_on("RESOURCE_RESERVE_PER_SLOT")
    }

    pub(crate) fn gpu_syntax(&self) -> GpuSyntax {
        match self.get("LSB_GPU_NEW_SYNTAX").map(str::to_ascii_lowercase).as_deref() {
            Some("extend") => GpuSyntax::Extended,
            Some("y") => GpuSyntax::Basic,
            Some(_) => GpuSyntax::Legacy,
            // The latest Fix Packs have it fixed, so their lsf.conf need not say.
            None if self.has_fix_pack(13) || (!self.has_conf && self.has_fix_pack(6)) => GpuSyntax::Extended,
            None => GpuSyntax::Legacy,
        }
    }
}

impl Lsf {
    pub(crate) async fn read_settings(&self) -> Result<Settings> {
        let conf = self.text("sh", &["-c", r#"cat "${LSF_ENVDIR:-/etc}/lsf.conf" 2>/dev/null || :"#]);
        match tokio::join!(self.text("lsid", &[]), self.text("bparams", &["-a"]), conf) {
            (Err(error), ..) if error.kind() == ErrorKind::Config => Ok(Settings::default()),
            (_, Err(error), _) | (.., Err(error))
                if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Timeout) =>
            {
                Err(error)
            }
            (lsid, parameters, conf) => {
                Ok(Settings::read(&lsid?, &parameters.unwrap_or_default(), &conf.unwrap_or_default()))
            }
        }
    }
}
