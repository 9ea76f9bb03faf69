use std::collections::HashMap;

use hpc_core::{
    Action, Error, ErrorKind, JobId, JobState, Result,
    backend::{Control, JobQuery},
    runner::Output,
};

use crate::{Lsf, bjobs::IDS_A_CALL, failure, ids};

impl Lsf {
    pub(crate) async fn act(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let mut results = HashMap::<JobId, Result<()>>::new();
        let (name, options) = match request.action {
            Action::Cancel => ("bkill", vec![]),
            Action::Signal(signal) => ("bkill", vec!["-s", signal.name()]),
            Action::Hold => ("bstop", vec![]),
            Action::Release => ("bresume", vec![]),
            Action::Requeue => ("brequeue", vec!["-a"]),
        };
        let targets = if request.action == Action::Hold {
            self.waiting(&request.ids, &mut results).await?
        } else {
            request.ids.clone()
        };
        for chunk in targets.chunks(IDS_A_CALL) {
            let args =
                options.iter().map(|option| (*option).to_owned()).chain(chunk.iter().map(ids::name_of));
            let output = self.commands.runner.run(&self.prepare(name, args)).await?;
            let verdicts = read(&output);
            if let Some(error) = verdicts
                .iter()
                .filter_map(|(_, verdict)| verdict.as_ref().err())
                .find(|error| error.is_temporary())
            {
                return Err(error.clone());
            }
            for (id, verdict) in verdicts {
                // One element that was acted on speaks for its array.
                let of_array = results.entry(id.whole()).or_insert_with(|| verdict.clone());
                *of_array = of_array.clone().or(verdict.clone());
                results.extend(id.index().map(|_| (id, verdict)));
            }
            if !output.is_success()
                && chunk.iter().any(|id| !results.contains_key(id) && !results.contains_key(&id.whole()))
            {
                return Err(failure::of_query(name, &output).with_may_have_applied(true));
            }
        }
        Ok(request
            .ids
            .iter()
            .map(|id| results.get(id).or(results.get(&id.whole())).cloned().unwrap_or(Ok(())))
            .collect())
    }

    /// The pending jobs among these. bstop would suspend one that runs, which a hold never does.
    async fn waiting(&self, ids: &[JobId], results: &mut HashMap<JobId, Result<()>>) -> Result<Vec<JobId>> {
        let query = JobQuery::ids(ids).state_only();
        let records = self.bjobs(&query).await?.records;
        results.extend(ids.iter().map(|id| {
            (id.clone(), Err(Error::new(ErrorKind::NotFound, "there is no such job in the queue")))
        }));
        for record in &records {
            let verdict = if record.state.is_final() {
                Err(Error::new(ErrorKind::AlreadyEnded, "the job has ended"))
            } else {
                Ok(())
            };
            for id in [record.id.clone(), record.id.whole()] {
                results.entry(id).and_modify(|result| *result = result.clone().or(verdict.clone()));
            }
        }
        let pending: Vec<JobId> = records
            .into_iter()
            .filter(|record| record.state == JobState::Pending)
            .map(|record| record.id)
            .collect();
        pending.iter().for_each(|id| _ = results.remove(id));
        Ok(pending)
    }
}

/// Reads `Job <41> is being terminated` and `Job <41[2]>: Job has already finished`.
pub(crate) fn read(output: &Output) -> Vec<(JobId, Result<()>)> {
    let verdict = |line: &str| {
        let (id, message) = line.strip_prefix("Job <")?.split_once('>')?;
        Some((ids::read(id)?, failure::of_job(message.trim_start_matches([':', ' '])).map_or(Ok(()), Err)))
    };
    output.text().lines().chain(output.stderr.lines()).filter_map(verdict).collect()
}
