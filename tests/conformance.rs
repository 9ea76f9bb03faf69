//! The conformance suite on every backend. `.ci/run` sets up what the ignored ones need.

use hpc_lsf::Lsf;
use hpc_slurm::{
    Pool, conformance_suite,
    prelude::*,
    testing::{FakeCluster, conformance::Target},
};

mod local {
    use super::*;
    conformance_suite!(Target::new(|| Local::new().cpus(8).pretend_gpus("a100", 2)).card("a100"));
}

mod fake {
    use super::*;
    conformance_suite!(Target::new(|| FakeCluster::new().running_programs()).card("a100"));
}

/// A pool whose state is in a folder of its own, which goes when the test ends.
fn pool_over(scheduler: impl Scheduler) -> Pool {
    thread_local!(static FOLDER: tempfile::TempDir = tempfile::tempdir().unwrap());
    let folder = FOLDER.with(|folder| folder.path().to_owned());
    Pool::new(Client::with_profile(scheduler, Profile::default().state_folder(&folder)), 4)
        .folder(folder.join("pool"))
}

mod local_pool {
    use super::*;

    conformance_suite!(Target::new(|| pool_over(Local::new().cpus(8).pretend_gpus("a100", 2))).card("a100"));
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: see tests/slurm-lab/README.md"))
}

/// The lab's commands are on no login shell's PATH, and a job that runs this suite needs the lab's address.
fn on_the_lab<S: Scheduler>(make: fn() -> S) -> Target {
    let is_passed = |name: &str| {
        name == "PATH"
            || ["SLURM_LAB_", "SLURMRESTD_", "HPC_TEST_"].iter().any(|start| name.starts_with(start))
    };
    let adjust = move |spec| {
        std::env::vars()
            .filter(|(name, _)| is_passed(name))
            .fold(spec, |spec: JobSpec, (name, value)| spec.secret_env(name, value))
    };
    Target::new(make).gpu_queue("gpu").card("a100").adjust(adjust)
}

fn rest(url: String) -> SlurmRest {
    SlurmRest::new(url).token(Token::new(variable("SLURM_LAB_JWT")))
}

mod slurm_cli {
    use super::*;
    conformance_suite!(
        #[ignore = "needs slurm-lab"]
        on_the_lab(Slurm::new)
    );
}

mod slurm_pool {
    use super::*;

    conformance_suite!(
        #[ignore = "needs slurm-lab"]
        on_the_lab(|| pool_over(Slurm::new()))
    );
}

mod slurm_rest {
    use super::*;
    conformance_suite!(
        #[ignore = "needs slurm-lab"]
        on_the_lab(|| rest(variable("SLURMRESTD_URL")))
    );
}

mod slurm_socket {
    use super::*;
    conformance_suite!(
        #[ignore = "needs slurm-lab"]
        on_the_lab(|| rest(format!("unix:{}", variable("SLURMRESTD_SOCKET"))))
    );
}

mod slurm_ssh {
    use super::*;

    fn over_ssh() -> Slurm {
        static SSH: std::sync::LazyLock<Ssh> =
            std::sync::LazyLock::new(|| Ssh::new("lab").config_file(variable("HPC_TEST_SSH_CONFIG")));
        Slurm::new().runner(SSH.clone())
    }
    conformance_suite!(
        #[ignore = "needs slurm-lab and sshd-lab"]
        on_the_lab(over_ssh)
    );
}

mod lsf_standin {
    use super::*;

    fn target() -> (Target, tempfile::TempDir) {
        let cluster = tempfile::tempdir().unwrap();
        std::fs::write(cluster.path().join("lsf.conf"), "LSB_GPU_NEW_SYNTAX=extend\n").unwrap();
        let lsf = Lsf::new()
            .commands_in(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lsf-standin/bin"))
            .config_folder(cluster.path().to_str().unwrap());
        (Target::new(move || lsf.clone()).gpu_queue("gpu").card("a100"), cluster)
    }
    conformance_suite!(
        #[ignore = "needs python3, and a minute"]
        target().0
    );
}

/// For a real cluster: see docs/backends.md.
mod lsf_cluster {
    use super::*;

    fn target() -> Target {
        let target = Target::new(Lsf::new).folder(variable("HPC_TEST_FOLDER"));
        let target = std::env::var("HPC_TEST_GPU_QUEUE").into_iter().fold(target, Target::gpu_queue);
        target.adjust(|spec| std::env::var("HPC_TEST_ACCOUNT").into_iter().fold(spec, JobSpec::account))
    }
    conformance_suite!(
        #[ignore = "needs an LSF cluster"]
        target()
    );
}
