use std::fmt;

use serde::Serialize;

use crate::{
    Capabilities, Client, Error, ErrorKind, Inventory, JobId, JobQuery, JobSpec, NodeState, OptionRole,
    Rules, StateKeeping, gpu::survey::offer, hostlist,
};

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    /// All is well.
    Ok,
    /// Something is worth knowing.
    Note,
    /// Jobs will not get what they need.
    Problem,
}

/// Why a job sees no GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NoGpuCause {
    /// The job asks for none.
    NotRequested,
    /// The request is wrong, or the site drops it.
    RequestWrong,
    /// The scheduler has none configured.
    NoneConfigured,
    /// The job is given one, and a program cannot detect it.
    NotDetected,
}

/// The result of one check. `Display` writes it for a person.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What was found.
    pub summary: String,
    /// What shows it.
    pub evidence: Option<String>,
    /// What to do.
    pub fix: Option<String>,
    /// Where this is why a job sees no GPU, which cause it is.
    pub cause: Option<NoGpuCause>,
}

impl Finding {
    /// A finding with no evidence or fix.
    pub fn new(severity: Severity, summary: impl Into<String>) -> Self {
        Self { severity, summary: summary.into(), evidence: None, fix: None, cause: None }
    }

    /// A problem that an error shows.
    pub fn from_error(summary: &str, error: &Error) -> Self {
        let evidence = [error.cause_text(), error.reply().unwrap_or_default()].join("\n");
        Self { fix: error.hint().map(Into::into), ..Self::new(Severity::Problem, summary).evidence(evidence) }
    }

    /// Adds the evidence.
    pub fn evidence(self, evidence: impl AsRef<str>) -> Self {
        Self { evidence: Some(evidence.as_ref().trim().to_owned()).filter(|text| !text.is_empty()), ..self }
    }

    /// Adds the fix.
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    /// Marks it as the reason why a job sees no GPU.
    pub fn because(self, cause: NoGpuCause) -> Self {
        Self { cause: Some(cause), ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<8} {}", self.severity, self.summary)?;
        self.evidence
            .iter()
            .flat_map(|text| text.lines())
            .try_for_each(|line| write!(f, "\n           {line}"))?;
        self.fix.iter().try_for_each(|fix| write!(f, "\n           fix: {fix}"))
    }
}

pub(crate) async fn doctor(client: &Client, spec: Option<&JobSpec>) -> Vec<Finding> {
    let capabilities = match client.capabilities().await {
        Ok(capabilities) => capabilities,
        Err(error) => return vec![Finding::from_error("the scheduler does not answer", &error)],
    };
    let mut findings = usual_checks(client, capabilities, spec).await;
    if let Some(checks) = &capabilities.checks {
        findings.extend(checks.run().await);
    }
    findings
}

async fn usual_checks(client: &Client, capabilities: &Capabilities, spec: Option<&JobSpec>) -> Vec<Finding> {
    let nodes = match client.nodes().await {
        Ok(nodes) => nodes,
        Err(error) => return vec![Finding::from_error("the scheduler does not answer", &error)],
    };
    let rules = &capabilities.rules;
    let answers = Finding::new(Severity::Ok, format!("{} answers", capabilities.family));
    let version =
        capabilities.version.as_ref().map(|version| format!(", version {version}")).unwrap_or_default();
    let mut findings =
        vec![answers.evidence(format!("cluster {}{version}, nodes: {}", capabilities.cluster, nodes.len()))];
    // A site's wrapper may refuse what polls ask, in any of their forms.
    let some = JobQuery::ids([JobId::new(1), JobId::new(2)]).since(crate::clock::now());
    for query in [some.clone().state_only(), some.clone()] {
        if let Err(error) = client.scheduler().jobs(&query).await {
            findings.push(Finding::from_error("jobs cannot be followed", &error));
            break;
        }
    }
    match client.scheduler().history(&some).await {
        Err(error) if rules.state != StateKeeping::Never => {
            let summary = if error.kind() == ErrorKind::Unsupported {
                "the cluster keeps no history"
            } else {
                "history cannot be read now"
            };
            findings.push(Finding::new(Severity::Note, summary).evidence(error.cause_text()).fix("keep the state folder on a file system that the nodes share, so that receipts give the outcomes"));
        }
        _ => {}
    }

    let inventory = Inventory::new(&nodes, Vec::new(), client.profile());
    let gpus = offer(&inventory.scope(None));
    if gpus.is_empty() {
        let severity = if spec.is_some() { Severity::Problem } else { Severity::Note };
        let finding =
            Finding::new(severity, "the scheduler has no GPUs configured").evidence("no node lists one");
        findings.push(finding.fix(rules.gpus.set_up_hint).because(NoGpuCause::NoneConfigured));
        return findings;
    }
    findings.push(
        Finding::new(Severity::Ok, "GPUs are configured")
            .evidence(format!("the most of each card on a node: {gpus}")),
    );
    let out: Vec<_> = nodes
        .iter()
        .filter(|node| !node.gpus.is_empty() && matches!(node.state, NodeState::Down | NodeState::Drained))
        .collect();
    if !out.is_empty() {
        let reasons = out
            .iter()
            .take(10)
            .map(|node| format!("{}: {}", node.name, node.reason.as_deref().unwrap_or("no reason given")));
        findings.push(
            Finding::new(Severity::Note, format!("{} GPU nodes take no jobs", out.len()))
                .evidence(reasons.collect::<Vec<_>>().join("\n")),
        );
    }
    let unsure =
        inventory.classes.iter().filter(|class| class.kinds.iter().any(|kind| kind.facts.may_have_more));
    let unsure = hostlist::expand(&unsure.map(|class| class.hosts.as_str()).collect::<Vec<_>>().join(","))
        .unwrap_or_default();
    if !unsure.is_empty() {
        let finding = Finding::new(
            Severity::Note,
            "the memory of some GPUs is not known, so requests count on the least",
        )
        .evidence(hostlist::fold(unsure));
        findings.push(finding.fix("describe them in a site profile; `hpc profile` drafts one"));
    }
    if let Some(spec) = spec {
        findings.push(check_request(client, rules, spec).await);
    }
    findings
}

async fn check_request(client: &Client, rules: &Rules, spec: &JobSpec) -> Finding {
    let has_native_gpus =
        rules.roles(spec).any(|role| matches!(role, OptionRole::GpusOnEachNode | OptionRole::GpusAnywhere));
    if spec.gpus.is_none() && !has_native_gpus {
        let finding = Finding::new(Severity::Problem, "the job asks for no GPU")
            .evidence("a queue with GPUs does not give a job one by itself");
        return finding.fix("add `--gpus 1`, or a `GpuRequest`").because(NoGpuCause::NotRequested);
    }
    // A script's own directive is sent unchecked, so here it is checked like any other request.
    let mut spec = spec.clone();
    spec.gpus.iter_mut().for_each(|gpus| gpus.as_written = None);
    match client.preview(spec).await {
        Ok(preview) => Finding::new(Severity::Ok, "the cluster has what the job asks for")
            .evidence([preview.notes.join("\n"), preview.request].join("\n")),
        Err(error) if error.field().is_some_and(|field| field.starts_with("gpus")) => {
            Finding::from_error("the request for GPUs cannot be met", &error)
                .because(NoGpuCause::RequestWrong)
        }
        Err(error) => Finding::from_error("the job cannot run", &error),
    }
}
