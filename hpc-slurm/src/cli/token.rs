//! Keeping `SLURM_JWT` from a job. sbatch needs it to sign in, and would copy it into what sites store.

use hpc_core::{Result, backend::script::without_comments, runner::Command};

use super::Slurm;
use crate::export::Export;

impl Slurm {
    /// The command that runs this sbatch so that the token stays out of the job's environment.
    pub(super) async fn keep_token_from_job(&self, mut sbatch: Command) -> Result<Command> {
        if !self.has_token().await? {
            return Ok(sbatch);
        }
        // With a file of variables, sbatch no longer looks at its own, so the file has to obey `--export`.
        let mut wanted = String::from("^");
        let mut options = sbatch.args.iter_mut().take_while(|arg| arg.starts_with('-'));
        if let Some(option) = options.find(|arg| arg.starts_with("--export=")) {
            let list = option["--export=".len()..].to_owned();
            let export = Export::parse(&list);
            if !export.takes_all {
                let is_name = |entry: &&str| entry.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
                let names: Vec<&str> =
                    export.entries.iter().copied().filter(is_name).chain(["SLURM_[^=]*"]).collect();
                wanted = format!("^({})=", names.join("|"));
            }
            if !export.takes_all && export.entries.is_empty() && !export.is_nil {
                // NONE would discard the file. A list of nothing means the same, and keeps it.
                *option = "--export=SLURM_EXPORT_ENV".into();
            }
            if !list.eq_ignore_ascii_case("ALL")
                && sbatch.env.iter().all(|(name, _)| name != "SLURM_EXPORT_ENV")
            {
                sbatch.env.push(("SLURM_EXPORT_ENV".into(), list));
            }
        } else {
            // Without this, 26.05 gives the job none of the file's variables.
            sbatch.args.insert(0, "--export=ALL".into());
        }
        // sbatch sets this one before it turns to the file.
        if let Some(hint) = sbatch
            .args
            .iter()
            .take_while(|arg| arg.starts_with('-'))
            .find_map(|arg| arg.strip_prefix("--hint="))
        {
            sbatch.env.push(("SLURM_HINT".into(), hint.into()));
        }
        let program = std::mem::replace(&mut sbatch.program, "bash".into());
        let script = without_comments(include_str!("without_token.sh"));
        sbatch.args.splice(0..0, ["-pc".into(), script, wanted, program]);
        Ok(sbatch)
    }

    async fn has_token(&self) -> Result<bool> {
        if self.commands.runner.is_local() {
            return Ok(std::env::var_os("SLURM_JWT").is_some());
        }
        let ask = || async {
            match self.commands.runner.run(&Command::new("sh", ["-c", r#"[ -n "$SLURM_JWT" ]"#])).await {
                Ok(output) => Ok(output.is_success()),
                Err(error) => Err(error.with_may_have_applied(false)),
            }
        };
        self.learnt.has_remote_token.get_or_try_init(ask).await.copied()
    }
}
