//! The manual's profiles, tables and links. Its Rust runs as doctests, and its commands on the lab.

use std::{collections::BTreeSet, fs, path::Path};

use hpc_sdk::{Family, Pool, Submission, prelude::*};

use crate::common::{Place, REPOSITORY};

/// The profile under a heading of docs/profiles.md.
fn profile(site: &str) -> Profile {
    let section = include_str!("../../docs/profiles.md").split_once(&format!("### {site}\n")).unwrap().1;
    let text = section.split_once("```toml\n").unwrap().1.split_once("```").unwrap().0;
    assert!(text.lines().count() <= 15);
    text.parse().unwrap()
}

/// The options for a request, on a cluster whose nodes cannot be listed.
async fn options(site: &str, family: Family, gpus: GpuRequest) -> hpc_sdk::Result<String> {
    let rules = if family == Family::Lsf { Lsf::rules() } else { Slurm::rules() };
    let job = Submission::resolve(JobSpec::new("job").gpus(gpus), &rules, &profile(site), None)?;
    let nothing = hpc_sdk::testing::ScriptedRunner::new();
    let preview = if family == Family::Lsf {
        Lsf::new().runner(nothing).preview(&job).await
    } else {
        Slurm::new().preview(&job).await
    };
    let is_about_gpus = |word: &&str| {
        ![
            "sbatch",
            "bsub",
            "--parsable",
            "--job-name",
            "--chdir",
            "--output",
            "--open-mode",
            "-J",
            "job",
            "-o",
            "/dev",
        ]
        .iter()
        .any(|start| word.starts_with(start))
    };
    Ok(preview?.request.split(' ').filter(is_about_gpus).collect::<Vec<_>>().join(" "))
}

#[tokio::test]
async fn nine_sites_spell_requests_their_own_way() {
    let (one, gib) = (|| GpuRequest::new(1), Memory::gib);
    let slurm = [
        ("Aalto Triton", one().card("H100"), "--gpus=h100:1"),
        ("Aalto Triton", one().memory(gib(40)), "--gres=min-vram:40g --gpus=1"),
        ("Aalto Triton", one().vendor(GpuVendor::Amd), "--partition=gpu-amd --gpus=1"),
        ("ETH Euler", GpuRequest::new(2).card("RTX 4090"), "--gpus=rtx_4090:2"),
        ("ETH Euler", one().memory(gib(24)), "--gres=gpumem:24g --gpus=1"),
        (
            "Stanford Sherlock",
            one().card("a100"),
            "--partition=gpu --gres=gpu:1 --constraint=GPU_SKU:A100_SXM4 --gpu_cmode=shared",
        ),
        (
            "Stanford Sherlock",
            one().memory(gib(40)).mode(GpuMode::ExclusiveProcess),
            "--partition=gpu --gres=gpu:1 '--constraint=GPU_MEM:48GB|GPU_MEM:80GB' --gpu_cmode=exclusive",
        ),
        ("Mila", one().card("a100").memory(gib(60)), "--gres=gpu:a100l:1"),
        ("Mila", one().memory(gib(45)), "--gres=gpu:48gb:1"),
        (
            "NERSC Perlmutter",
            one().memory(gib(80)),
            "--account=m0000_g --gres=gpu:1 '--constraint=gpu&hbm80g'",
        ),
        ("KU Leuven", one().card("h100"), "--partition=gpu_h100 --gres=gpu:1 --clusters=wice"),
        ("KU Leuven", one().memory(gib(70)), "--partition=gpu_a100,gpu_h100 --gres=gpu:1 --clusters=wice"),
    ];
    for (site, gpus, expected) in slurm {
        assert_eq!(options(site, Family::Slurm, gpus).await.unwrap(), expected, "{site}");
    }
    let lsf = [
        ("DKFZ", one().memory(gib(40)), "-q gpu -gpu num=1/host:mode=shared:j_exclusive=yes:gmem=37683M"),
        ("St. Jude", one(), "-q gpu -gpu num=1/host:mode=shared:j_exclusive=yes"),
        ("Older LSF", one().mode(GpuMode::ExclusiveProcess), "-R 'rusage[ngpus_excl_p=1/host]'"),
    ];
    for (site, gpus, expected) in lsf {
        assert_eq!(options(site, Family::Lsf, gpus).await.unwrap(), expected, "{site}");
    }
    assert_eq!(
        options("DKFZ", Family::Lsf, one().mode(GpuMode::Shared)).await.unwrap_err().field(),
        Some("gpus.mode")
    );
}

fn blocks<'a>(page: &'a str, kind: &str) -> Vec<&'a str> {
    page.split(&format!("```{kind}\n")).skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

#[test]
fn the_administrators_profile_is_read() {
    let profile: Profile = blocks(include_str!("../../docs/administrators.md"), "toml")[0].parse().unwrap();
    assert!(profile.limits.is_poll_interval_strict());
}

#[test]
fn the_tutorials_first_part_needs_no_cluster() {
    let first_part = include_str!("../../docs/tutorial.md").split_once("## On a cluster").unwrap().0;
    let output =
        Place::bare().out(&format!("set -e; unset HPC_SCHEDULER\n{}", blocks(first_part, "sh").concat()));
    assert_eq!(output, "hello\ntask 1\ntask 2\ntask 3");
}

/// The public fields of a struct, or the variants of an enum.
fn declared_names(source: &str, declaration: &str) -> BTreeSet<String> {
    let body = source.split_once(declaration).unwrap().1.split_once("\n}").unwrap().0;
    let name = |line: &str| {
        Some(
            line.strip_prefix("    pub ")
                .and_then(|field| field.split(':').next())
                .or_else(|| line.trim().strip_suffix(','))?
                .to_owned(),
        )
    };
    let is_a_name = |name: &String| name.chars().all(|c| c.is_alphanumeric() || c == '_');
    body.lines().filter_map(name).filter(is_a_name).collect()
}

#[tokio::test]
async fn the_reference_has_each_field_and_says_which_backends_refuse_it() {
    let page = include_str!("../../docs/jobspec.md");
    let rows: Vec<Vec<&str>> = page
        .lines()
        .filter(|line| line.starts_with("| `"))
        .map(|line| line.split('|').map(str::trim).collect())
        .collect();
    let listed: BTreeSet<String> = rows.iter().map(|row| row[1].replace('`', "")).collect();
    assert_eq!(listed, declared_names(include_str!("../../hpc-core/src/spec/mod.rs"), "pub struct JobSpec"));

    let folder = tempfile::tempdir().unwrap();
    let local = Client::new(Local::new());
    let pool =
        Pool::new(Client::new(hpc_sdk::testing::FakeCluster::new()), 1).folder(folder.path()).into_client();
    let rules_of = async |client: &Client| (*client.capabilities().await.unwrap().rules).clone();
    let backends = [Slurm::rules(), Lsf::rules(), rules_of(&local).await, rules_of(&pool).await];
    for feature in backends.iter().flat_map(|rules| &rules.features) {
        let Some(field) = feature.field() else { continue };
        let row = rows.iter().find(|row| row[1] == format!("`{field}`")).unwrap();
        for (rules, cell) in backends.iter().zip(&row[3..]) {
            assert_eq!(*cell == "Refused", !rules.supports(*feature), "{field} on {}", rules.family);
        }
    }
}

#[test]
fn the_engines_guide_has_each_kind_of_error() {
    let kinds = declared_names(include_str!("../../hpc-core/src/error.rs"), "pub enum ErrorKind");
    let table = include_str!("../../docs/engines.md").split_once("| `ErrorKind` |").unwrap().1;
    let first_cells =
        table.lines().filter(|line| line.starts_with("| `")).filter_map(|line| line.split('|').nth(1));
    let listed = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(Into::into);
    assert_eq!(listed.collect::<BTreeSet<String>>(), kinds);
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let root = Path::new(REPOSITORY);
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in pages.chain([root.join("README.md"), root.join("CHANGELOG.md")]) {
        let text = fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let is_its_heading = |line: &str| {
                let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
                line.starts_with('#')
                    && words.replace(|c: char| !c.is_alphanumeric() && c != '-', "") == anchor
            };
            let has_heading = || fs::read_to_string(&target).unwrap().lines().any(is_its_heading);
            assert!(target.exists() && (anchor.is_empty() || has_heading()), "{link} in {}", page.display());
        }
    }
}
