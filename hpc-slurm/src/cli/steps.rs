//! Where a signal should go in a job that has no job script to pass it on.

use std::collections::{BTreeSet, HashMap, hash_map::Entry};

use hpc_core::{JobId, Signal, Tag, backend::JobQuery};

use super::{Slurm, script_file::reads_bash_env};
use crate::{ids, job_script::signal_asked_for_by};

impl Slurm {
    /// Those of these jobs whose `srun` steps should get a signal, because it would only kill their script.
    pub(super) async fn to_signal_by_steps(
        &self,
        signal: Signal,
        cluster: Option<&str>,
        ids: &[&JobId],
    ) -> BTreeSet<JobId> {
        let mut found = BTreeSet::new();
        let query = JobQuery::ids(self.with_steps(cluster, ids).await);
        let wanted: Vec<&JobId> = query.ids.iter().flatten().collect();
        if wanted.is_empty() {
            return found;
        }
        let mut scripts = HashMap::new();
        for record in self.jobs_by_id(&query, cluster, &wanted).await.unwrap_or_default().records {
            let script = match scripts.entry(record.id.number()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert(self.batch_script(cluster, &record.id).await),
            };
            // The job script names every signal, and is also under our bash scripts.
            if let Some(script) = script
                && !(Tag::of(&record).is_some() && reads_bash_env(script))
                && !names(script, signal)
                && signal_asked_for_by(script) != Some(signal)
            {
                found.insert(record.id);
            }
        }
        found
    }

    async fn with_steps(&self, cluster: Option<&str>, ids: &[&JobId]) -> Vec<JobId> {
        let mut args = vec!["--steps".to_owned(), "--noheader".into(), "--format=%i".into()];
        args.push(match ids {
            [id] => format!("--jobs={}", ids::plain(id)),
            _ => self.me(),
        });
        let Ok(output) = self.read(self.prepare("squeue", cluster, args)).await else { return Vec::new() };
        let text = output.text();
        let steps = text.lines().filter_map(|line| line.trim().split_once('.'));
        let jobs: BTreeSet<&str> =
            steps.filter(|(_, step)| step.parse::<u32>().is_ok()).map(|(job, _)| job).collect();
        ids.iter().filter(|id| jobs.contains(&*ids::plain(id))).map(|id| (*id).clone()).collect()
    }

    async fn batch_script(&self, cluster: Option<&str>, id: &JobId) -> Option<String> {
        let command =
            self.prepare("scontrol", cluster, ["write", "batch_script", &id.number().to_string(), "-"]);
        Some(self.read(command).await.ok()?.text().into_owned()).filter(|script| script.starts_with("#!"))
    }
}

/// Whether a script names a signal outside its comments, as it must to handle it.
fn names(script: &str, signal: Signal) -> bool {
    let number = signal.number().to_string();
    for line in script.lines().filter(|line| !line.trim_start().starts_with('#')) {
        let words: Vec<&str> = line.split(|c: char| !c.is_ascii_alphanumeric()).collect();
        let is_trap = words.contains(&"trap");
        for word in words {
            let name = word.strip_prefix("SIG").or(word.strip_prefix("TRAP")).unwrap_or(word);
            if name == signal.name() || (is_trap && (word == number || word.parse() == Ok(signal))) {
                return true;
            }
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handler_is_told_from_a_directive() {
        for script in [
            "trap save USR1",
            "trap 'exit' 2 10",
            "trap : sigusr1",
            "signal(signal.SIGUSR1, f)",
            "TRAPUSR1() {",
        ] {
            assert!(names(script, Signal::Usr1), "{script}");
        }
        assert!(!names("#SBATCH --signal=USR1@60\ntrap clean EXIT\nsleep 10", Signal::Usr1));
    }
}
