//! The version, and the site's settings that change what a request means.

use std::collections::HashMap;

use hpc_core::{ErrorKind, Result};

use crate::Lsf;

#[derive(Debug, Default)]
pub(crate) struct Settings {
    pub(crate) version: Option<String>,
    pub(crate) cluster: Option<String>,
    pub(crate) has_conf: bool,
    pub(crate) caller: Caller,
    values: HashMap<String, String>,
}

/// The user, on the host where the commands run.
#[derive(Debug, Default)]
pub(crate) struct Caller {
    pub(crate) name: String,
    pub(crate) home: String,
    /// Whether `LSB_NTRIES` is set.
    pub(crate) limits_tries: bool,
    /// `LSB_DEFAULTQUEUE`.
    default_queues: String,
}

/// Prints what [`Caller`] holds, and then lsf.conf.
const READ_HOST: &str = r#"printf '%s\0' "$(id -un)" "$HOME" "$LSB_NTRIES" "$LSB_DEFAULTQUEUE"
cat "${LSF_ENVDIR:-/etc}/lsf.conf" 2>/dev/null || :"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GpuSyntax {
    /// Resources such as `ngpus_excl_p`.
    Legacy,
    /// `-gpu` with `num`, `mode`, `mps` and `j_exclusive` alone.
    Basic,
    Extended,
}

impl Settings {
    /// `host` is what [`READ_HOST`] prints.
    pub(crate) fn read(lsid: &str, parameters: &str, host: &str) -> Self {
        let (caller, conf) = match host.splitn(5, '\0').collect::<Vec<_>>()[..] {
            [name, home, tries, queues, conf] => {
                let (name, home, default_queues) = (name.into(), home.into(), queues.into());
                (Caller { name, home, limits_tries: !tries.is_empty(), default_queues }, conf)
            }
            _ => (Caller::default(), host),
        };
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
            caller,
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

    /// The queues that LSF tries, in order, for a job that names none.
    pub(crate) fn default_queues(&self) -> &str {
        crate::values::present(&self.caller.default_queues).or(self.get("DEFAULT_QUEUE")).unwrap_or_default()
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
        let conf = self.text("sh", &["-c", READ_HOST]);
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
