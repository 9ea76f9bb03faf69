//! Places to run programs in: a folder, with the variables of a scheduler or of none.
#![allow(dead_code)]

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Once,
    time::{Duration, Instant},
};

use serde_json::Value;

pub(crate) const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// A scratch folder that any user can write, with `hpc` on the PATH of what runs in it.
pub(crate) struct Place {
    folder: tempfile::TempDir,
    pub(crate) env: Vec<(String, String)>,
}

/// What a line of bash did.
#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Place {
    /// With no scheduler, and no GPU even where the machine has one.
    pub(crate) fn bare() -> Self {
        let folder =
            tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o777)).tempdir().unwrap();
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
        let mut place = Self { folder, env: Vec::new() };
        fs::create_dir(place.path("bin")).unwrap();
        place.install(Path::new(env!("CARGO_BIN_EXE_hpc")));
        let home = place.path("").display().to_string();
        place.set("PATH", format!("{home}bin:/usr/bin:/bin"));
        [
            ("HOME", home.as_str()),
            ("HPC_SCHEDULER", "local"),
            ("CUDA_VISIBLE_DEVICES", ""),
            ("ROCR_VISIBLE_DEVICES", ""),
        ]
        .into_iter()
        .for_each(|(name, value)| place.set(name, value));
        place
    }

    /// With the stand-in LSF commands, and these lines in lsf.conf.
    pub(crate) fn lsf(conf: &str) -> Self {
        let mut place = Self::bare();
        place.write("lsf.conf", conf);
        place.set("LSF_ENVDIR", place.path("").display().to_string());
        place.set("HPC_SCHEDULER", "lsf");
        place.set("PATH", format!("{REPOSITORY}/tests/lsf-standin/bin:{}", place.variable("PATH")));
        place
    }

    /// A copy, since another user may not be able to reach the build folder.
    fn install(&self, program: &Path) {
        // Written by a child, the file is never open in a process that this one forks.
        assert!(Command::new("cp").arg(program).arg(self.path("bin")).status().unwrap().success());
    }

    pub(crate) fn with_examples(self, names: &[&str]) -> Self {
        static BUILD: Once = Once::new();
        BUILD.call_once(|| {
            assert!(
                Command::new(env!("CARGO"))
                    .args(["build", "-q", "--examples"])
                    .current_dir(REPOSITORY)
                    .status()
                    .unwrap()
                    .success()
            )
        });
        names.iter().for_each(|name| {
            self.install(&Path::new(env!("CARGO_BIN_EXE_hpc")).with_file_name("examples").join(name))
        });
        self
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<String>) {
        self.env.retain(|(other, _)| other != name);
        self.env.push((name.into(), value.into()));
    }

    pub(crate) fn variable(&self, name: &str) -> &str {
        &self.env.iter().find(|(other, _)| other == name).unwrap().1
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub(crate) fn write(&self, file: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(file).parent().unwrap())
            .and_then(|()| fs::write(self.path(file), text))
            .unwrap();
    }

    pub(crate) fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap_or_default()
    }

    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new("bash");
        command
            .args(["-o", "pipefail", "-c", line])
            .env_clear()
            .envs(self.env.clone())
            .current_dir(&self.folder)
            .stdin(std::process::Stdio::null());
        command
    }

    pub(crate) fn run(&self, line: &str) -> Ran {
        let output = self.command(line).output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ran { code: output.status.code().unwrap_or(-1), out, err }
    }

    /// The output of a line that must succeed.
    #[track_caller]
    pub(crate) fn out(&self, line: &str) -> String {
        let ran = self.run(line);
        assert_eq!(ran.code, 0, "{line}\n{}{}", ran.out, ran.err);
        ran.out.trim_end().to_owned()
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Vec<Value> {
        self.out(line).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Repeats a line until it succeeds.
    #[track_caller]
    pub(crate) fn until(&self, line: &str) {
        let start = Instant::now();
        while self.run(line).code != 0 {
            assert!(start.elapsed().as_secs() < 200, "this never came true: {line}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Puts `examples/gpu_job.sh` here, with the module that it loads. The script's login shell finds that.
    pub(crate) fn with_gpu_job(self) -> Self {
        let place = self.with_examples(&["gpu_info"]);
        place.out("mkdir tools && mv bin/gpu_info tools");
        place.write(
            "modules/gpu-tools",
            format!("#%Module\nprepend-path PATH {}\n", place.path("tools").display()),
        );
        place.write("gpu_job.sh", include_str!("../../examples/gpu_job.sh"));
        place
    }
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}
