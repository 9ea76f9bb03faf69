//! Tests on real Slurm. Each starts a cluster of its own with slurm-lab, so they need root.
//!
//! `HPC_LAB_RELEASE` picks the release, 24.11 by default. `cargo test --test lab -- --ignored` runs them all.

mod arguments;
mod attaching;
mod cards;
#[path = "../common/mod.rs"]
mod common;
mod containers;
mod days_work;
mod differential;
mod faults;
mod gpus;
mod job_script;
mod keys;
mod like_sbatch;
mod like_the_fake;
mod load;
mod pools;
mod programs;
mod ranks;
mod records;
mod resuming;
mod scripts;
mod sites;
mod usage;

use std::{collections::BTreeMap, ops::Deref, process::Command};

use common::{Place, REPOSITORY};
use hpc_sdk::prelude::*;

/// A cluster, which is taken down when this is dropped.
struct Lab {
    name: String,
    place: Place,
}

fn release() -> String {
    std::env::var("HPC_LAB_RELEASE").unwrap_or("24.11".into())
}

/// The Debian system that the lab's programs come from.
fn root_file_system() -> String {
    format!(
        "{}/{}/root",
        std::env::var("SLURM_LAB_CACHE").unwrap_or("/var/cache/slurm-lab".into()),
        release()
    )
}

fn slurm_lab(args: &str) -> String {
    let output = Command::new(format!("{REPOSITORY}/tests/slurm-lab/slurm-lab"))
        .args(args.split_whitespace())
        .output()
        .unwrap();
    assert!(output.status.success(), "slurm-lab {args}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

impl Lab {
    /// Writes a script that is found before any other program of its name.
    fn put_on_path(&mut self, name: &str, script: &str) {
        self.write(&format!("tools/{name}"), script);
        self.out("chmod +x tools/*");
        let path = format!("{}:{}", self.path("tools").display(), self.variable("PATH"));
        self.place.set("PATH", path);
    }

    /// `options` are those of `slurm-lab up`.
    fn up(options: &str) -> Self {
        Self::up_in(Place::bare(), options)
    }

    fn up_in(place: Place, options: &str) -> Self {
        let mut lab = Self { name: format!("t{:08x}", fastrand::u32(..)), place };
        slurm_lab(&format!("up {} {} {options}", release(), lab.name));
        lab.act_as("root");
        lab
    }

    /// Takes the variables of `slurm-lab env`, with this user's token for REST.
    fn act_as(&mut self, user: &str) {
        let env = self.out(&format!(
            "eval \"$({REPOSITORY}/tests/slurm-lab/slurm-lab env {} {user} --no-jwt)\"; env",
            self.name
        ));
        let variables = env
            .lines()
            .filter_map(|line| line.split_once('='))
            .filter(|(name, _)| name.starts_with("SLURM") || *name == "PATH");
        variables.for_each(|(name, value)| self.place.set(name, value));
        self.place.set("HPC_SCHEDULER", "slurm");
        self.write("token", self.variable("SLURM_LAB_JWT"));
        self.write(
            "rest.toml",
            format!("url = {:?}\ntoken_file = {:?}\n", self.variable("SLURMRESTD_URL"), self.path("token")),
        );
    }

    /// `verb` is `stop`, `start`, `pause` or `resume`.
    fn daemon(&self, verb: &str, daemon: &str) {
        slurm_lab(&format!("{verb}-daemon {} {daemon}", self.name));
    }

    fn profile(&self) -> Profile {
        Profile::default().state_folder(self.path("state"))
    }

    /// A client by the commands and one by REST, with default settings.
    fn clients(&self) -> [Client; 2] {
        self.clients_with(self.profile())
    }

    fn clients_with(&self, profile: Profile) -> [Client; 2] {
        let commands = self.variable("PATH").split(':').next().unwrap();
        let cli = Slurm::new().commands_in(commands).config_file(self.variable("SLURM_CONF"));
        let rest =
            SlurmRest::new(self.variable("SLURMRESTD_URL")).token(Token::from_file(self.path("token")));
        [Client::with_profile(cli, profile.clone()), Client::with_profile(rest, profile)]
    }

    fn shell(&self, command: &str) -> JobSpec {
        JobSpec::shell(command).workdir(self.path(""))
    }

    /// Each job's fields in `scontrol show job`, by its id.
    fn shown(&self) -> BTreeMap<u64, BTreeMap<String, String>> {
        let fields = |job: &str| {
            let mut fields = BTreeMap::<String, String>::new();
            for line in job.lines().map(str::trim) {
                let is_one_field =
                    ["Std", "WorkDir", "Comment", "Tres"].iter().any(|start| line.starts_with(start));
                let pairs = line.split(|c| c == ' ' && !is_one_field).filter_map(|pair| pair.split_once('='));
                fields.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
            }
            Some((fields.get("JobId")?.parse().ok()?, fields))
        };
        self.out("SLURM_TIME_FORMAT=%s scontrol show job").split("\n\n").filter_map(fields).collect()
    }
}

/// The folder with conda-forge's PyTorch and Apptainer, which `.ci/full` installs.
fn conda_programs() -> String {
    std::env::var("HPC_TEST_CONDA")
        .expect("HPC_TEST_CONDA names an environment with pytorch-cpu and apptainer")
        + "/bin"
}

/// What comes before a command for it to use slurmrestd.
const BY_REST: &str = "HPC_SCHEDULER=slurm-rest HPC_PROFILE=rest.toml";

impl Deref for Lab {
    type Target = Place;

    fn deref(&self) -> &Place {
        &self.place
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        slurm_lab(&format!("down {}", self.name));
    }
}
