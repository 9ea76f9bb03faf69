//! What Slurm's error messages mean. Its commands and slurmrestd use the same words.

use hpc_core::{Error, ErrorKind, ErrorKind::*};

struct Meaning {
    words: &'static [&'static str],
    kind: ErrorKind,
    cause: &'static str,
    hint: &'static str,
    field: Option<&'static str>,
    may_have_applied: bool,
}

const fn certain(
    words: &'static [&'static str],
    kind: ErrorKind,
    cause: &'static str,
    hint: &'static str,
) -> Meaning {
    Meaning { words, kind, cause, hint, field: None, may_have_applied: false }
}

const fn ambiguous(words: &'static [&'static str], kind: ErrorKind, cause: &'static str) -> Meaning {
    Meaning {
        words,
        kind,
        cause,
        hint: "the controller may be busy; try later",
        field: None,
        may_have_applied: true,
    }
}

const QUOTA_WORDS: &[&str] = &["MaxSubmitJob", "SubmitJobsLimit", "GrpSubmitJob"];
/// What sbatch says before it waits for room in the controller's table of jobs.
pub(crate) const SLEEPS_FOR_ROOM: &str = "sleeping and retrying";

/// The first that matches counts, so whatever leaves a request in doubt comes first.
const MEANINGS: &[Meaning] = &[
    ambiguous(
        &["Socket timed out", "Connection timed out", "Timer expired"],
        Timeout,
        "the controller gave no answer in time",
    ),
    ambiguous(
        &[
            "Zero Bytes were transmitted",
            "(send failure)",
            "(receive failure)",
            "(shutdown failure)",
            "Message send failure",
            "Message receive failure",
            "Communication connection failure",
            "Communication shutdown failure",
            "Unexpected message received",
            "Connection reset",
            "Broken pipe",
            "Transport endpoint",
            "Insane message length",
            "Unexpected missing socket",
            "Header lengths are longer",
        ],
        Unavailable,
        "the connection to the controller broke",
    ),
    certain(
        &[
            "Unable to contact slurm controller",
            "backup controller in standby",
            "Unable to query jobs state: Unspecified error",
        ],
        Unavailable,
        "the controller cannot be reached",
        "try later, or check `scontrol ping`",
    ),
    certain(
        &["accounting storage is disabled"],
        Unsupported,
        "this cluster keeps no history",
        "ask the site to enable accounting",
    ),
    certain(
        &[
            "Protocol authentication error",
            "Invalid authentication credential",
            "Munge encode failed",
            "Authentication failure",
            "Authentication does not apply",
        ],
        Auth,
        "Slurm does not accept the credentials",
        "if a token is in use, get a new one with `scontrol token`; else check that munge runs",
    ),
    certain(
        &["Problem talking to the database", "Unable to connect to database", "persistent connection"],
        Unavailable,
        "the accounting database cannot be reached",
        "try later",
    ),
    certain(QUOTA_WORDS, QuotaFull, "the limit on queued jobs is reached", "wait for jobs to end"),
    certain(
        &[
            "Resource temporarily unavailable",
            "Job can not be altered now",
            "RPC rate limit",
            "Rate limit exceeded, please retry",
        ],
        Unavailable,
        "the controller cannot do this now",
        "try later",
    ),
    certain(
        &["Could not establish a configuration source", "Unable to process configuration file"],
        Config,
        "Slurm's commands cannot find their configuration",
        "set SLURM_CONF, or use a login node",
    ),
    certain(
        &["Invalid job array specification"],
        ArrayTooLarge,
        "the array goes past the site's highest index",
        "use fewer tasks, or `submit_all`, which splits",
    ),
    certain(
        &["Invalid job id specified"],
        NotFound,
        "there is no such job in the queue",
        "check the id and the cluster",
    ),
    certain(
        &["already completing or completed", "Job has already finished"],
        AlreadyEnded,
        "the job has ended",
        "submit it again",
    ),
    certain(
        &["Access/permission denied", "Invalid user id"],
        PermissionDenied,
        "Slurm does not allow it",
        "check whose job it is, and whom you are acting as",
    ),
    certain(
        &[
            "Requested node configuration is not available",
            "Memory specification can not be satisfied",
            "More processors requested than permitted",
            "Node count specification invalid",
        ],
        Unsatisfiable,
        "no node in the queue has what the job asks for",
        "`hpc gpus` shows what each queue has",
    ),
    Meaning {
        field: Some("queue"),
        ..certain(
            &["Invalid partition name", "invalid partition specified"],
            Rejected,
            "there is no such queue",
            "`sinfo -s` lists the queues",
        )
    },
    certain(
        &["Invalid account"],
        Rejected,
        "the account is unknown, or not allowed in this queue",
        "`sacctmgr show associations user=$USER` lists yours",
    ),
    certain(
        &["Invalid qos"],
        Rejected,
        "the QOS is unknown or not allowed",
        "`sacctmgr show associations user=$USER` lists yours",
    ),
    certain(
        &["Invalid feature specification"],
        Rejected,
        "no node has one of the features",
        "`sinfo -o %f` lists the features",
    ),
    certain(
        &["Invalid generic resource", "Invalid GRES", "Invalid Trackable"],
        Rejected,
        "the cluster does not know this kind of resource",
        "`hpc doctor` checks its GPU configuration",
    ),
    certain(
        &["Job dependency problem"],
        Rejected,
        "a job that it depends on is unknown",
        "check the ids of the dependencies",
    ),
];

/// The error that a message stands for, if it is one that we know.
pub(crate) fn recognise(message: &str) -> Option<Error> {
    let meaning =
        MEANINGS.iter().find(|meaning| meaning.words.iter().any(|words| message.contains(words)))?;
    let error = Error::new(meaning.kind, meaning.cause).with_reply(message).with_hint(meaning.hint);
    let error = if let Some(field) = meaning.field { error.with_field(field) } else { error };
    Some(error.with_may_have_applied(meaning.may_have_applied))
}

pub(crate) fn classify(message: &str) -> Error {
    recognise(message).unwrap_or_else(|| Error::new(Rejected, "Slurm refused").with_reply(message))
}

/// The error for a submission that the controller has refused.
///
/// A site's plugin can add any words to the reply, even Slurm's own, so only the `verdict` says what happened.
pub(crate) fn of_submission(verdict: &str, reply: &str) -> Error {
    let says = |text: &str, phrases: &[&str]| phrases.iter().any(|words| text.contains(words));
    let error = if says(
        verdict,
        &[
            "Resource temporarily unavailable",
            "Unable to create job record",
            "MaxJobCount limit reached",
            SLEEPS_FOR_ROOM,
        ],
    ) {
        Error::new(ClusterFull, "the controller's table of jobs is full").with_hint("wait for jobs to end")
    } else if verdict.contains("other parameter too long") {
        Error::new(ScriptTooLarge, "its script, or a name or path in it, is longer than the site allows")
            .with_hint("move long arguments into a file; `scontrol show config` has any max_script_size")
    } else if verdict.contains("accounting/QOS policy")
        && let Some(words) = QUOTA_WORDS.iter().find(|words| reply.contains(*words))
    {
        classify(words)
    } else {
        classify(verdict)
    };
    error.with_reply(reply)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_to_connect_is_safe_to_send_again() {
        let refused = classify(
            "sbatch: error: Batch job submission failed: Unable to contact slurm controller (connect failure)",
        );
        assert!(refused.is_temporary() && !refused.may_have_applied());
        for doubtful in [
            "Socket timed out on send/recv operation",
            "Unable to contact slurm controller (receive failure)",
        ] {
            assert!(classify(doubtful).may_have_applied(), "{doubtful}");
        }
    }

    #[test]
    fn only_the_verdict_says_what_became_of_a_submission() {
        let policy = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)";
        for (message, verdict, kind) in [
            ("QOSMaxSubmitJobPerUserLimit", policy, QuotaFull),
            ("QOSMaxWallDurationPerJobLimit", policy, Rejected),
            ("", "Resource temporarily unavailable", ClusterFull),
            ("", "MaxJobCount limit reached", ClusterFull),
            ("", "Pathname of a file, directory or other parameter too long", ScriptTooLarge),
            ("Out of hours: try again later", "Unspecified error", Rejected),
            ("Connection timed out to the billing server", "Unspecified error", Rejected),
            ("See MaxSubmitJobs in our guide", "Access/permission denied", PermissionDenied),
        ] {
            let error = of_submission(verdict, &format!("{message}\n{verdict}"));
            assert_eq!((error.kind(), error.may_have_applied()), (kind, false), "{message}");
            assert!(error.reply().unwrap().contains(message));
        }
    }
}
