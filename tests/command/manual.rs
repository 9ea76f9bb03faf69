//! The manual's profiles. Its Rust runs as doctests, and its commands on the lab.

use hpc_sdk::{Family, Submission, prelude::*};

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
