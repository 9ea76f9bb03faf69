//! The core names no scheduler: what differs between them is in each backend's rules.

use std::{fs, path::Path};

/// What a branch on a scheduler or its marker would have in it, in lower case.
const SIGNS: [&str; 4] = ["slurm", "lsf", "sbatch", "bsub"];

/// The lines of code that name a scheduler. Comments and tests may.
fn lines_naming_a_scheduler(source: &str) -> Vec<&str> {
    let code = source.split("#[cfg(test)]\nmod ").next().unwrap_or_default();
    let has_sign = |line: &&str| {
        // Whatever the backend, a job must not inherit another job's variables, so the core lists those of each.
        let words =
            line.split('"').enumerate().filter(|(place, word)| place % 2 == 0 || !word.starts_with("SLURM"));
        let line = words.map(|(_, word)| word).collect::<Vec<_>>().join("\"").to_lowercase();
        let is_long_option =
            |word: &str| word.starts_with("--") && word.ends_with(|c: char| c.is_ascii_alphabetic());
        SIGNS.iter().any(|sign| line.contains(sign)) || line.split('"').any(is_long_option)
    };
    code.lines().filter(|line| !line.trim_start().starts_with("//")).filter(has_sign).collect()
}

fn search(folder: &Path, found: &mut Vec<String>) -> usize {
    let mut files = 0;
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        // `family.rs` defines the names.
        if path.ends_with("src/testing") || path.ends_with("src/family.rs") {
            continue;
        } else if path.is_dir() {
            files += search(&path, found);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = fs::read_to_string(&path).unwrap();
            found.extend(
                lines_naming_a_scheduler(&source).iter().map(|line| format!("{}: {line}", path.display())),
            );
            files += 1;
        }
    }
    files
}

#[test]
fn no_code_outside_the_testing_kit_names_slurm_or_lsf() {
    let mut found = Vec::new();
    let files = search(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut found);
    assert!(files > 50 && found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn each_way_to_branch_is_noticed() {
    for line in [
        "if family == Family::Lsf {",
        "let is_slurm = true;",
        "family.to_string() == \"LSF\"",
        "option.name == \"--clusters\"",
        "line.starts_with(\"#SBATCH\")",
    ] {
        assert_eq!(lines_naming_a_scheduler(line), [line]);
    }
}
