use std::time::{Duration, SystemTime};

use hpc_core::{Family, JobId, Memory, hostlist};

/// What the scheduler gave the job that this process runs in.
///
/// ```
/// let variables = [("SLURM_JOB_ID", "41"), ("SLURM_JOB_NODELIST", "gpu[1-2]"), ("SLURM_JOB_GPUS", "2,3")];
/// let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
///
/// let job = hpc_gpu::Allocation::from_variables(variable).unwrap();
/// assert_eq!((job.id.number(), job.hosts.len(), job.gpus.len()), (41, 2, 2));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The scheduler.
    pub family: Family,
    /// The job or task. Its `index` is the array index, which on LSF is one less than `LSB_JOBINDEX`.
    pub id: JobId,
    /// Its hosts, each once.
    pub hosts: Vec<String>,
    /// Its CPUs or slots on this host.
    pub cpus: Option<u32>,
    /// Its GPUs on this host, as the scheduler numbers them. A cgroup renumbers them for the process, so find
    /// the devices with [`visible`](crate::visible).
    pub gpus: Vec<String>,
    /// This task's place among the job's, counted from 0. `None` in a program that no launcher started.
    pub rank: Option<u32>,
    /// How many attempts came before this one. `None` for an LSF job that was submitted some other way.
    pub attempt: Option<u32>,
    /// Its host memory on this host, where the scheduler says.
    pub memory: Option<Memory>,
    /// When its time limit runs out.
    pub end_time: Option<SystemTime>,
}

impl Allocation {
    /// This process's job, or `None` outside one.
    pub fn current() -> Option<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// How long the job may still run.
    ///
    /// ```
    /// let variables = [("SLURM_JOB_ID", "41"), ("SLURM_JOB_END_TIME", "1700000000"), ("SLURM_RESTART_COUNT", "2")];
    /// let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
    ///
    /// let job = hpc_gpu::Allocation::from_variables(variable).unwrap();
    /// assert_eq!((job.attempt, job.time_left()), (Some(2), Some(std::time::Duration::ZERO)));
    /// ```
    pub fn time_left(&self) -> Option<Duration> {
        Some(self.end_time?.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// The job that these variables tell of.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let first =
            |names: &[&str]| names.iter().find_map(|name| variable(name).filter(|value| !value.is_empty()));
        let number = |name: &str| variable(name)?.parse::<u32>().ok();
        let list =
            |names: &[&str]| first(names).iter().flat_map(|list| list.split(',')).map(Into::into).collect();
        let task = |id: JobId, index: Option<u32>| index.map_or(id.clone(), |index| id.task(index));
        let end_time = first(&["SLURM_JOB_END_TIME", "HPC_END_TIME"])
            .and_then(|epoch| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(epoch.parse().ok()?)));
        let (rank, attempt) = (number("HPC_TASK_RANK"), number("HPC_ATTEMPT"));
        if let Some(id) = first(&["HPC_LOCAL_JOB"]).and(variable("HPC_JOB_ID")) {
            let gpus = list(&["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]);
            return Some(Self {
                family: Family::Local,
                id: id.parse().ok()?,
                hosts: vec!["localhost".into()],
                cpus: None,
                gpus,
                rank,
                attempt,
                memory: None,
                end_time,
            });
        }
        if let Some(id) = first(&["SLURM_ARRAY_JOB_ID", "SLURM_JOB_ID"]) {
            let (cpus, gpus) = (number("SLURM_CPUS_ON_NODE"), number("SLURM_GPUS_ON_NODE"));
            let memory =
                [("SLURM_MEM_PER_NODE", Some(1)), ("SLURM_MEM_PER_CPU", cpus), ("SLURM_MEM_PER_GPU", gpus)]
                    .into_iter()
                    .find_map(|(name, times)| {
                        Some(Memory::mib(number(name).filter(|mib| *mib > 0)?.into()) * times?)
                    });
            return Some(Self {
                family: Family::Slurm,
                id: task(id.parse().ok()?, number("SLURM_ARRAY_TASK_ID")),
                hosts: hostlist::expand(&variable("SLURM_JOB_NODELIST").unwrap_or_default())
                    .unwrap_or_default(),
                cpus,
                // The batch script has a SLURM_PROCID too, but no step.
                rank: number("SLURM_STEP_NUM_TASKS").and(number("SLURM_PROCID")),
                attempt: number("SLURM_RESTART_COUNT").or(Some(0)),
                memory,
                end_time,
                gpus: list(&["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"]),
            });
        }
        let id = task(
            variable("LSB_JOBID")?.parse().ok()?,
            number("LSB_JOBINDEX").and_then(|element| element.checked_sub(1)),
        );
        let pairs = variable("LSB_MCPU_HOSTS").unwrap_or_default();
        let words: Vec<&str> = pairs.split_whitespace().collect();
        let short = |name: &str| name.split('.').next().map(str::to_owned);
        let here = variable("HOSTNAME").and_then(|name| short(&name));
        let (pairs, _) = words.as_chunks::<2>();
        let own = pairs.iter().find(|[host, _]| short(host) == here).or(pairs.first());
        Some(Self {
            family: Family::Lsf,
            id,
            hosts: words.iter().step_by(2).map(|host| (*host).to_owned()).collect(),
            cpus: own.and_then(|pair| pair[1].parse().ok()),
            gpus: list(&["CUDA_VISIBLE_DEVICES_ORIG", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"]),
            rank: rank.or_else(|| number("LSF_PM_TASKID")?.checked_sub(1)),
            attempt,
            memory: variable("LSB_CG_MEMLIMIT")
                .and_then(|limit| u64::from_str_radix(limit.strip_prefix("0x")?, 16).ok())
                .map(Memory::bytes),
            end_time,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Option<Allocation> {
        Allocation::from_variables(|name| {
            variables.split(';').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        })
    }

    #[test]
    fn an_array_task_has_the_id_that_the_client_knows() {
        assert_eq!(
            read("SLURM_JOB_ID=169;SLURM_ARRAY_JOB_ID=163;SLURM_ARRAY_TASK_ID=0").unwrap().id.to_string(),
            "163_0"
        );
        let lsf = read("LSB_JOBID=7;LSB_JOBINDEX=1;LSB_MCPU_HOSTS=a 4 b 2 ;HOSTNAME=b.site;CUDA_VISIBLE_DEVICES=0;CUDA_VISIBLE_DEVICES_ORIG=5").unwrap();
        assert_eq!(
            (lsf.id.to_string(), lsf.hosts.join(" "), lsf.cpus, lsf.gpus.join(" ")),
            ("7_0".into(), "a b".into(), Some(2), "5".into())
        );
        assert_eq!(read("LSB_JOBID=7;LSB_JOBINDEX=0").unwrap().id.index(), None);
        assert_eq!(read("CUDA_VISIBLE_DEVICES=0"), None);
    }
}
