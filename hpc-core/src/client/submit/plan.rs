//! Putting specs in the site's terms, and dividing them into submissions. Previews share this with rounds.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Run, Submitter,
    pack::{self, Item, PackLimits, ScriptBytes, Splitter},
};
use crate::{JobSpec, Preview, Result, Streams, Submission, Tag, client::cluster::Site};

/// The items that travel as one submission: one job, or a packed array.
pub(super) struct Planned {
    pub(super) tag: Tag,
    pub(super) template: Arc<Submission>,
    pub(super) items: Vec<Item>,
    pub(super) script_bytes: ScriptBytes,
}

impl Planned {
    /// The index of an item's task, where several are packed.
    pub(super) fn index_of(&self, position: usize) -> Option<u32> {
        (self.items.len() > 1).then_some(position as u32)
    }

    pub(super) fn has_keys(&self) -> bool {
        self.items.iter().any(|item| item.key.is_some())
    }
}

/// Items by template, in the order in which those were first seen.
pub(super) fn by_template(items: impl IntoIterator<Item = Item>) -> Vec<Vec<Item>> {
    let mut groups = BTreeMap::<usize, Vec<Item>>::new();
    for item in items {
        groups.entry(item.template.serial).or_default().push(item);
    }
    groups.into_values().collect()
}

impl Submitter {
    /// Divides the items of one template, which has been prepared for the site.
    pub(super) fn divide(
        &self,
        site: &Site,
        run: &Run,
        template: Submission,
        items: Vec<Item>,
    ) -> Vec<Planned> {
        let most_tasks = site.capabilities.max_array_tasks.map_or(usize::MAX, |limit| limit as usize);
        let limits = PackLimits {
            tasks: self.gate.array_limit().min(most_tasks),
            script_bytes: self
                .gate
                .script_limit()
                .min(site.capabilities.max_script_bytes.unwrap_or(usize::MAX)),
        };
        let runs = pack::split(&template, site.rules(), &items, limits);
        let (template, mut items) = (Arc::new(template), items.into_iter());
        let planned = |(length, script_bytes)| Planned {
            script_bytes,
            tag: self.next_tag(template.spec.label.as_deref(), run),
            template: template.clone(),
            items: items.by_ref().take(length).collect(),
        };
        runs.into_iter().map(planned).collect()
    }

    /// The submission itself, and the streams of each item.
    pub(super) fn build(
        &self,
        site: &Site,
        run: &Run,
        planned: &Planned,
    ) -> Result<(Submission, Vec<Arc<Streams>>)> {
        let (mut submission, streams) = pack::build(&planned.template, site.rules(), &planned.items)?;
        submission.needs_short_script = matches!(planned.script_bytes, ScriptBytes::Short(_));
        self.cluster.reroute_if_known(&mut submission);
        submission.set_tag(&planned.tag, self.cluster.profile().tag, site.rules());
        if run.has_folder {
            submission.receipt = site.receipts.as_ref().map(|receipts| receipts.job_paths(&planned.tag));
        }
        Ok((submission, streams))
    }

    /// What would be sent for these specs. Nothing is queued or written.
    pub(in crate::client) async fn preview(
        &self,
        specs: impl IntoIterator<Item = JobSpec>,
    ) -> Result<Vec<Preview>> {
        let mut splitter = Splitter::default();
        let items = specs.into_iter().map(|spec| splitter.split(spec).1).collect::<Result<Vec<_>>>()?;
        let (run, mut previews) = (Run { has_folder: true, ..Run::new() }, Vec::new());
        for items in by_template(items) {
            let action = format!("submit {:?}", items[0].template.spec.display_name());
            previews.extend(self.preview_alike(&run, items).await.map_err(|error| error.during(action))?);
        }
        Ok(previews)
    }

    async fn preview_alike(&self, run: &Run, items: Vec<Item>) -> Result<Vec<Preview>> {
        let site = self.cluster.site().await?;
        let template = self.cluster.prepare((*items[0].template.spec).clone()).await?;
        let mut previews = Vec::new();
        for planned in self.divide(site, run, template, items) {
            let (submission, _) = self.build(site, run, &planned)?;
            let mut preview = self.cluster.preview(&submission).await?;
            if !submission.other_queues.names.is_empty() && !submission.other_queues.are_closed {
                let queues = submission.other_queues.names.join(", ");
                preview.notes.push(format!("if the default queue refuses it, such GPUs are in {queues}"));
            }
            preview.notes.splice(0..0, submission.notes);
            previews.push(preview);
        }
        Ok(previews)
    }
}
