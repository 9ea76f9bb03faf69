//! What LSF's messages mean. Every failure exits with 255, so only the words tell.

use hpc_core::{Error, ErrorKind, runner::Output};

const AWAY: [&str; 8] = [
    "LSF is down",
    "LSF is processing your request",
    "Cannot connect to LSF",
    "not responding",
    "concurrent query limit",
    "non-LSF host rejected",
    "Cannot locate master",
    "LIM is down",
];
/// The request may have been on its way when these came.
const BROKEN: [&str; 5] =
    ["Failed in an LSF library call", "timed out", "Timeout", "Communication time out", "Connection reset"];
/// Over a quota, bsub says this, and tries again by itself until it is stopped.
pub(crate) const WAITS_FOR_ROOM: &str = "Pending job threshold reached. Retrying";
const FULL: [&str; 2] = ["Pending job threshold", "pending job limit"];

fn says(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}

pub(crate) fn words(output: &Output) -> String {
    format!("{}{}", output.stderr, output.text().chars().take(2000).collect::<String>())
}

fn away(words: &str) -> Error {
    Error::new(ErrorKind::Unavailable, "LSF does not answer")
        .with_reply(words)
        .with_hint("try later, or check `lsid`")
}

pub(crate) fn of_query(name: &str, output: &Output) -> Error {
    let words = words(output);
    if says(&words, &AWAY) || says(&words, &BROKEN) {
        away(&words)
    } else {
        Error::protocol(format!("{name}'s reply cannot be read"), &words)
    }
}

/// Over SSH, a bsub that waits for room is stopped only by its deadline.
pub(crate) fn of_unfinished_bsub(error: Error) -> Error {
    if says(error.reply().unwrap_or_default(), &FULL) { error.with_kind(ErrorKind::QuotaFull) } else { error }
}

pub(crate) fn of_bsub(output: &Output) -> Error {
    let words = words(output);
    // Notices of an outage may come before the verdict.
    let verdict = words.lines().find(|line| line.contains("Job not submitted")).unwrap_or_default();
    let refused = |kind, cause, hint| Error::new(kind, cause).with_reply(&words).with_hint(hint);
    if says(verdict, &BROKEN) || (verdict.is_empty() && says(&words, &AWAY)) {
        away(&words).with_may_have_applied(true)
    } else if says(verdict, &AWAY) {
        away(&words)
    } else if says(&words, &FULL) {
        refused(ErrorKind::QuotaFull, "the limit on pending jobs is reached", "wait for jobs to start")
            .with_may_have_applied(verdict.is_empty())
    } else if verdict.contains("No such queue") {
        refused(ErrorKind::Rejected, "there is no such queue", "`bqueues` lists the queues")
            .with_field("queue")
    } else if says(verdict, &["array index too large", "array size"]) {
        refused(
            ErrorKind::ArrayTooLarge,
            "the array goes past the site's highest index",
            "use fewer tasks, or `submit_all`, which splits",
        )
    } else if says(verdict, &["Too many processors", "Too many tasks", "hard limit"]) {
        refused(ErrorKind::Unsatisfiable, "the queue does not allow so much", "`bqueues -l` shows its limits")
    } else if !verdict.is_empty()
        || (says(&words, &["Usage", "illegal option", "invalid option"]) && !output.is_success())
    {
        Error::new(ErrorKind::Rejected, "LSF refused").with_reply(&words)
    } else {
        Error::protocol("bsub ended without saying whether it queued the job", &words)
            .with_may_have_applied(true)
    }
}

/// What a control command says of one job. `None` where it is as was wanted.
pub(crate) fn of_job(message: &str) -> Option<Error> {
    let (kind, cause) = match message {
        _ if says(message, &["is being", "in progress", "not suspended", "not in a suspended"]) => {
            return None;
        }
        _ if message.contains("already finished") => (ErrorKind::AlreadyEnded, "the job has ended"),
        _ if says(message, &["No matching job", "not found"]) => {
            (ErrorKind::NotFound, "there is no such job in the queue")
        }
        _ if message.contains("ermission denied") => {
            (ErrorKind::PermissionDenied, "the job is someone else's")
        }
        _ if says(message, &AWAY) || says(message, &BROKEN) => {
            return Some(away(message).with_may_have_applied(true));
        }
        _ => (ErrorKind::Rejected, "LSF refused"),
    };
    Some(Error::new(kind, cause).with_reply(message))
}
