use std::{collections::BTreeSet, fmt::Write};

use crate::{Client, Result};

pub(crate) async fn draft(client: &Client) -> Result<String> {
    let (capabilities, inventory) = (client.capabilities().await?, client.inventory().await?);
    let quoted = |text: &str| toml::Value::from(text).to_string();
    let mut text = format!(
        "# Site profile for cluster {}. Every key is optional.\nformat = 1\n",
        quoted(&capabilities.cluster).replace('\n', " ")
    );
    let queues: Vec<_> = inventory.queues.iter().map(|queue| queue.name.as_str()).collect();
    if !queues.is_empty() {
        let _ = writeln!(
            text,
            "# queue = {}  # of {}",
            quoted(inventory.default_queue().unwrap_or_default()),
            queues.join(", ")
        );
    }
    text.push_str("# account = \"\"\n");

    let mut entries = BTreeSet::new();
    for (class, kind) in
        inventory.classes.iter().flat_map(|class| class.kinds.iter().map(move |kind| (class, kind)))
    {
        let facts = &kind.facts;
        let has_namesake = inventory
            .classes
            .iter()
            .flat_map(|class| &class.kinds)
            .any(|other| other.gpus.card == kind.gpus.card && other.facts.memory != facts.memory);
        let features = class
            .gpu_features
            .iter()
            .filter(|_| kind.gpus.card.is_none() || has_namesake)
            .map(|feature| quoted(feature))
            .collect::<Vec<_>>();
        let card = facts.card.map(|card| card.name).or(kind.gpus.card.as_deref());
        let is_selected = !features.is_empty() || (kind.gpus.card.is_some() && !has_namesake);
        let (Some(card), None, true) = (card, &facts.slice, is_selected) else {
            entries.extend(facts.slice.is_none().then(|| {
                format!("\n# No type or feature selects the {} on {}.\n", kind.title(), class.hosts)
            }));
            continue;
        };
        let mut entry = format!("\n[[gpus.cards]]\ncard = {}\n", quoted(card));
        let _ = match facts.memory {
            Some(memory) if facts.memory_source == crate::MemorySource::Measured => {
                writeln!(entry, "memory = \"{memory}\"  # measured")
            }
            Some(memory) if !facts.may_have_more => writeln!(entry, "memory = \"{memory}\""),
            memory => writeln!(
                entry,
                "# memory = \"{}\"  # the cluster does not say",
                memory.map(|memory| memory.to_string()).unwrap_or_default()
            ),
        };
        entry.extend(kind.gpus.card.iter().map(|name| format!("type = {}\n", quoted(name))));
        entry.extend((!features.is_empty()).then(|| format!("features = [{}]\n", features.join(", "))));
        entries.insert(entry);
    }
    Ok(entries.into_iter().fold(text, |text, entry| text + &entry))
}
