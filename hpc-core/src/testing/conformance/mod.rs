//! The suite that every backend passes. Its jobs really run, and need bash.
//!
//! ```no_run
//! use hpc_core::{Local, testing::conformance::Target};
//!
//! hpc_core::conformance_suite!(Target::new(|| Local::new().cpus(8).pretend_gpus("a100", 2)).card("a100"));
//! ```
//!
//! Each case names the [features](Feature) that it needs. For a backend whose rules lack one, the case checks that this is
//! refused, and prints a line to say that it did no more.
//!
//! An attribute before the target goes on every test, such as `#[ignore = "needs a cluster"]`. The tests
//! mostly wait, so run them side by side with `--test-threads 32`.

mod control;
mod endings;
mod environment;
mod features;
mod refusals;
mod training;

use std::{
    fmt,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::time::{sleep, timeout};

use crate::{Client, Feature, GpuRequest, Job, JobSpec, JobState, Log, Outcome, Profile, Rules, Scheduler};

/// The cases, for [`conformance_suite!`](crate::conformance_suite).
#[doc(hidden)]
pub mod cases {
    pub use super::{control::*, endings::*, environment::*, features::*, training::*};
}

/// Declares a test for each case of the [conformance suite](crate::testing::conformance).
#[macro_export]
macro_rules! conformance_suite {
    (@each $attributes:tt $target:expr; $($case:ident $needs:tt)*) => {
        $($crate::conformance_suite!(@one $attributes $target; $case $needs);)*
    };
    (@one [$(#[$attribute:meta])*] $target:expr; $case:ident [$($need:ident)*]) => {
        #[test]
        $(#[$attribute])*
        fn $case() {
            $target.run(&[$($crate::backend::Feature::$need),*], $crate::testing::conformance::cases::$case);
        }
    };
    (#[$attribute:meta] $target:expr) => {
        $crate::conformance_suite!(@all [#[$attribute]] $target);
    };
    (@all $attributes:tt $target:expr) => {
        $crate::conformance_suite!(@each $attributes $target;
            a_time_limit_ends_the_job [TimeLimit]
            exit_codes_are_reported []
            a_killed_program_fails []
            a_log_that_cannot_be_opened_fails_the_job []
            a_missing_directory_fails_the_job []
            a_failed_set_up_has_its_own_cause []
            a_cancelled_job_is_cancelled_even_if_it_exits_0 []
            a_requeue_is_a_new_attempt [RequeueAction]
            a_held_job_waits_for_its_release [Hold Dependencies]
            a_signal_reaches_the_program [SignalAction]
            a_signal_goes_past_a_shell_to_its_handler [SignalAction]
            a_signal_reaches_one_task_of_an_array [SignalAction Array]
            a_job_that_is_not_running_is_not_signalled [SignalAction Hold]
            a_waiting_task_is_cancelled_alone [Array Hold]
            unknown_ids_are_not_found []
            ids_are_read_as_they_are_shown []
            keys_and_references_find_the_same_job []
            text_reaches_the_job_unchanged []
            no_name_breaks_a_listing []
            secrets_stay_out_of_previews []
            the_callers_variables_change_nothing [Gpus Hold]
            a_job_submits_a_job [Array Nodes Tasks Memory TaskLauncher]
            streams_go_to_their_files []
            a_follower_shows_no_earlier_run [Hold]
            scripts_and_set_up_lines_run []
            arrays_count_from_0_and_keep_their_throttle [Array]
            dependencies_order_jobs_or_cancel_them [Dependencies Hold]
            gpus_are_given_or_refused [Gpus]
            a_launcher_starts_each_task [Nodes Tasks CpusPerTask TaskLauncher]
            a_launcher_runs_a_script [Nodes Tasks TaskLauncher]
            ranks_know_their_places [Distributed Gpus]
            the_first_rank_to_fail_ends_the_job [Distributed Tasks]
            every_rank_has_time_to_save [Distributed Tasks]
            a_warned_attempt_is_run_again [Attempts Warning SignalAction]
            an_unfinished_last_attempt_is_no_success [Attempts Warning SignalAction]
            a_cancel_or_a_failure_ends_all_attempts [Attempts]
            a_start_time_is_kept [StartTime]
            records_tell_where_and_when []
            packed_jobs_keep_their_own_arguments [Array Dependencies]
        );
    };
    ($target:expr) => {
        $crate::conformance_suite!(@all [] $target);
    };
}

/// A backend under test, and what the suite needs to know about its cluster.
#[derive(Clone)]
pub struct Target {
    make: Arc<dyn Fn() -> Arc<dyn Scheduler> + Send + Sync>,
    adjust: Arc<dyn Fn(JobSpec) -> JobSpec + Send + Sync>,
    folder: PathBuf,
    gpu_queue: Option<String>,
    card: Option<String>,
}

impl Target {
    /// A backend, made afresh for each case. Its cluster needs a node with 4 CPUs and, if it has GPUs, a node with 2.
    pub fn new<S: Scheduler>(make: impl Fn() -> S + Send + Sync + 'static) -> Self {
        let make = Arc::new(move || Arc::new(make()) as Arc<dyn Scheduler>);
        Self {
            make,
            adjust: Arc::new(|spec| spec),
            folder: std::env::temp_dir(),
            gpu_queue: None,
            card: None,
        }
    }

    /// Sets a folder that this host shares with the nodes. By default, the temporary one.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), ..self }
    }

    /// Sets the queue for jobs with GPUs.
    pub fn gpu_queue(self, queue: impl Into<String>) -> Self {
        Self { gpu_queue: Some(queue.into()), ..self }
    }

    /// Names an NVIDIA card of which some node has two.
    pub fn card(self, card: impl Into<String>) -> Self {
        Self { card: Some(card.into()), ..self }
    }

    /// Changes every spec, for example to add an account.
    pub fn adjust(self, adjust: impl Fn(JobSpec) -> JobSpec + Send + Sync + 'static) -> Self {
        Self { adjust: Arc::new(adjust), ..self }
    }

    /// Runs one case that needs these features, and panics if it fails. Its jobs are cancelled either way.
    pub fn run<F: Future<Output = ()> + Send + 'static>(
        self,
        needs: &'static [Feature],
        case: impl FnOnce(Harness) -> F + Send + 'static,
    ) {
        let folder = tempfile::Builder::new()
            .prefix("hpc-conformance-")
            .tempdir_in(&self.folder)
            .expect("a folder for the case");
        // The jobs may run as another user.
        std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o777)).expect("an open folder");
        let label = format!("conformance-{}", uuid::Uuid::new_v4().simple());
        let mut profile = Profile::default().label(&label).state_folder(folder.path().join("state"));
        (profile.limits.poll_interval, profile.limits.grace) =
            (Duration::from_millis(500), Duration::from_secs(15));
        let scheduler = (self.make)();
        let client = Client::shared(scheduler.clone(), profile);
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let (own_client, path) = (client.clone(), folder.path().to_owned());
        let run = async move {
            let rules = own_client.capabilities().await.expect("the cluster's capabilities").rules.clone();
            let harness = Harness { client: own_client, scheduler, rules, folder: path, target: self, test };
            let lacking: Vec<Feature> = needs.iter().copied().filter(|need| !harness.has(*need)).collect();
            if lacking.is_empty() { case(harness).await } else { refusals::check(harness, &lacking).await }
        };

        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime").block_on(
            async {
                let result = tokio::spawn(timeout(Duration::from_secs(300), run)).await;
                let _ = client.cancel_labelled(&label).await;
                result
                    .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
                    .expect("the case to end in 5 minutes");
            },
        );
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target").field("folder", &self.folder).finish_non_exhaustive()
    }
}

/// What a case works with.
#[doc(hidden)]
pub struct Harness {
    client: Client,
    scheduler: Arc<dyn Scheduler>,
    rules: Arc<Rules>,
    folder: PathBuf,
    target: Target,
    test: String,
}

impl fmt::Debug for Harness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.fmt(f)
    }
}

impl Harness {
    fn has(&self, feature: Feature) -> bool {
        self.rules.supports(feature)
    }

    /// A job that stays in the queue: held where that is possible, and otherwise running.
    fn lasting(&self) -> JobSpec {
        self.shell("sleep 600").hold(self.has(Feature::Hold))
    }

    fn spec(&self, spec: JobSpec) -> JobSpec {
        (self.target.adjust)(spec.workdir(&self.folder))
    }

    fn shell(&self, command: &str) -> JobSpec {
        self.spec(JobSpec::shell(command))
    }

    fn with_gpus(&self, spec: JobSpec, gpus: GpuRequest) -> JobSpec {
        self.target.gpu_queue.iter().fold(spec.gpus(gpus), JobSpec::queue)
    }

    async fn submit(&self, spec: JobSpec) -> Job {
        self.client.submit(spec).await.unwrap()
    }

    async fn outcome(&self, spec: JobSpec) -> Outcome {
        self.submit(spec).await.wait().await.unwrap()
    }

    /// The output of a job that must complete.
    async fn output(&self, spec: JobSpec) -> String {
        let job = self.submit(spec).await;
        let outcome = job.wait().await.unwrap();
        let output = job.logs(Log::Stdout).await;
        assert!(outcome.is_success(), "{outcome:?}\n{output:?}");
        output.unwrap()
    }

    /// A job that has run these lines and goes on waiting.
    async fn running(&self, first: &str) -> Job {
        let mut spec = self.shell(&format!("{first}\ntouch started\nwhile :; do sleep 0.2; done"));
        spec.requeue = self.has(Feature::Requeue).then_some(true);
        let job = self.submit(spec).await;
        self.until_there_is("started").await;
        self.until(&job, JobState::Running).await;
        job
    }

    async fn until_there_is(&self, file: &str) {
        while !self.path(file).exists() {
            sleep(Duration::from_millis(50)).await;
        }
    }

    async fn until(&self, job: &Job, state: JobState) {
        while job.status().await.unwrap().state != state {
            assert!(!job.state().is_final(), "{:?} will never be {state}", job.record());
            sleep(Duration::from_millis(300)).await;
        }
    }

    fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        self.folder.join(file)
    }

    fn read(&self, file: impl AsRef<Path>) -> String {
        std::fs::read_to_string(self.path(&file))
            .unwrap_or_else(|error| panic!("{}: {error}", file.as_ref().display()))
    }
}
