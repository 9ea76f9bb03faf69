use std::collections::BTreeMap;

use super::{
    Client, only,
    pack::{self, Item, Templates},
};
use crate::{JobSpec, Preview, Result, Tag};

impl Client {
    /// What [`submit`](Self::submit) would send. Nothing is queued or written.
    pub async fn preview(&self, spec: JobSpec) -> Result<Preview> {
        only(self.preview_all([spec]).await?.into_iter().map(Ok).collect())
    }

    /// What [`submit_all`](Self::submit_all) would send, a preview for each job or packed array.
    pub async fn preview_all(&self, specs: impl IntoIterator<Item = JobSpec>) -> Result<Vec<Preview>> {
        let (mut templates, mut groups) = (Templates::default(), BTreeMap::<usize, Vec<Item>>::new());
        for spec in specs {
            let item = templates.split(spec)?;
            groups.entry(item.template).or_default().push(item);
        }
        let mut previews = Vec::new();
        for (template, items) in groups {
            let spec = templates.get(template);
            let added = self.preview_group(spec.clone(), items.iter().collect(), &mut previews).await;
            added.map_err(|error| error.during(format!("submit {:?}", spec.display_name())))?;
        }
        Ok(previews)
    }

    async fn preview_group(
        &self,
        spec: JobSpec,
        items: Vec<&Item>,
        previews: &mut Vec<Preview>,
    ) -> Result<()> {
        let (site, template) = (self.site().await?, self.prepare(spec).await?);
        let mut rest = &items[..];
        for length in pack::split(&template, &items, self.array_limit(site)) {
            let (mut submission, _) = pack::build(&template, site.capabilities.family, &rest[..length])?;
            rest = &rest[length..];
            self.mark(&mut submission, &Tag::new(self.label(), &self.0.run, previews.len() as u64 + 1), site);
            let mut preview = self.0.calls.preview(&submission).await?;
            if !submission.other_queues.is_empty() {
                preview.notes.push(format!(
                    "if the default queue refuses it, such GPUs are in {}",
                    submission.other_queues.join(", ")
                ));
            }
            preview.notes.splice(0..0, submission.notes);
            previews.push(preview);
        }
        Ok(())
    }
}
