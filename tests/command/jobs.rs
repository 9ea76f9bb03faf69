//! Picking jobs and reading them, on the stand-in LSF.

use crate::common::{Place, assert_has};

/// With a sweep of four lines that has ended, two of them failed in different ways.
fn after_a_sweep() -> Place {
    let place = Place::lsf("LSB_GPU_NEW_SYNTAX=extend");
    let evil = r"printf '\033]0;x\007\033[31mKeyError\033[0m\n' >&2; exit 1";
    place.write("lines", format!("seq 5\n{evil}\ntrue\necho no disk >&2; exit 1\n"));
    place.out("hpc submit --each lines --name fit --stderr 'err-{id}'");
    assert_eq!(place.run("hpc wait --name fit").code, 1);
    place
}

#[test]
fn a_sweep_is_folded_and_its_failures_are_told_apart() {
    let place = after_a_sweep();
    let status = place.out("hpc status");
    assert_eq!(status.lines().count(), 3, "{status}");
    assert_has(&status, &["2 completed", "2 failed"]);
    assert_eq!(place.json("hpc status --json --state failed")[1]["command"], "echo no disk >&2; exit 1");

    let why = place.out("hpc why");
    assert_has(&why, &["1 failed", "| no disk", "KeyError", "ran: echo no disk", "2 completed"]);
    assert!(!why.contains(['\x1b', '\x07']), "{why:?}");
    assert_eq!(place.json("hpc why --json")[0]["causes"].as_array().unwrap().len(), 3);
}

#[test]
fn logs_have_a_tail_a_path_and_a_pointer_to_errors() {
    let place = after_a_sweep();
    let id = place.json("hpc status --json")[0]["id"].as_str().unwrap().replace("_0", "");
    assert_eq!(place.out(&format!("hpc logs --tail 2 {id}_0")), "4\n5");
    assert_eq!(place.out(&format!("hpc logs --tail 9 {id}_0 | wc -l; hpc logs --tail 0 {id}_0")), "5");
    assert_eq!(place.out(&format!("cat $(hpc logs --path --stderr {id}_3)")), "no disk");
    assert_has(&place.run(&format!("hpc logs {id}_3")).err, &["--stderr prints"]);
    assert_eq!(place.json(&format!("hpc status --json '{id}_[1,3]'")).len(), 2);
}

#[test]
fn a_cancel_takes_only_what_is_named() {
    let place = Place::lsf("");
    let ids =
        ["a", "b", "b", "c", "d"].map(|name| place.out(&format!("hpc submit --hold --name {name} -- true")));
    let held = || place.json("hpc status --json --state held").len();
    assert_eq!((place.run("hpc cancel").code, place.run("hpc cancel --name typo").code, held()), (2, 1, 5));
    assert_eq!(place.run("hpc cancel --since 1h").code, 2);
    place.out("hpc cancel --name b");
    assert_eq!(held(), 3);
    place.out(&format!("hpc cancel {}-{}", ids[0], ids[3]));
    assert_eq!(held(), 1);
    place.out("hpc cancel --all");
    assert_eq!(held(), 0);
}

#[test]
fn many_jobs_that_a_search_finds_each_have_a_cause() {
    let place = Place::lsf("");
    place.out("hpc submit --hold --name many --array 0-29 -- true");
    let answers = place.json("hpc why --json --name many");
    assert_eq!((answers.len(), &answers[29]["cause"]), (30, &"held".into()));
    assert_ne!(answers[0]["id"], answers[29]["id"]);
}
