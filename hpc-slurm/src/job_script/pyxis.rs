//! Starting a job's container through Pyxis, which adds options to `srun`.

use hpc_core::{Error, Result, Submission, profile::ContainerRuntime};

/// For the job script.
pub(super) const CHECK: &str =
    "hpc_launcher_has_containers() { [[ $(srun --help 2>&1) = *--container-image* ]]; }";

/// The options for `srun`, if Pyxis is to start the job's container.
pub(super) fn options(submission: &Submission) -> Result<Option<Vec<String>>> {
    let Some(container) =
        submission.container().filter(|container| container.runtime == Some(ContainerRuntime::Pyxis))
    else {
        return Ok(None);
    };
    let workdir = submission.workdir();
    let mut mounts = Vec::new();
    if workdir != "/" {
        mounts.push(format!("{0}:{0}", plain("workdir", workdir)?));
    }
    for mount in &container.mounts {
        let access = if mount.is_read_only { ":ro" } else { "" };
        mounts.push(format!(
            "{}:{}{access}",
            plain("mounts", &mount.source)?,
            plain("mounts", &mount.target)?
        ));
    }
    let mut options =
        vec![format!("--container-image={}", container.image), format!("--container-workdir={workdir}")];
    if !mounts.is_empty() {
        options.push(format!("--container-mounts={}", mounts.join(",")));
    }
    // The image's own variables would outrank these.
    let names = Vec::from_iter(submission.variable_names());
    if !names.is_empty() {
        options.push(format!("--container-env={}", names.join(",")));
    }
    if submission.spec().launcher.is_none() {
        options.extend(["--nodes=1".into(), "--ntasks=1".into()]);
    }
    Ok(Some(options))
}

/// Pyxis splits its list at commas and colons, and enroot splits an entry at blanks.
fn plain<'a>(field: &str, path: &'a str) -> Result<&'a str> {
    if path.contains(|c: char| c.is_whitespace() || ",:\\$".contains(c)) {
        return Err(Error::unsupported(field, format!("Pyxis cannot mount {path:?}"))
            .with_hint("use a path with no blank, comma, colon, backslash or dollar sign"));
    }
    Ok(path)
}
