use std::collections::{HashMap, HashSet};

use hpc_core::{ErrorKind, Node, NodeGpus, NodeState, Queue, QueueAccess, Result};
use serde::Deserialize;

use crate::{Lsf, values};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) struct Row {
    host_name: String,
    queue_name: String,
    status: String,
    max: String,
    njobs: String,
    hosts: String,
}

/// The cells of a per-GPU table by host and GPU. Only a host's first row names it, and long names shift the columns.
pub(crate) struct GpuTable<'a> {
    headings: Vec<&'a str>,
    pub(crate) rows: Vec<Vec<&'a str>>,
    places: HashMap<(&'a str, &'a str), usize>,
}

impl<'a> GpuTable<'a> {
    pub(crate) fn read(text: &'a str) -> Self {
        let mut lines = text.lines().skip_while(|line| !line.starts_with("HOST_NAME"));
        let headings = lines.next().unwrap_or_default().split_whitespace().collect();
        let (mut rows, mut host) = (Vec::new(), "");
        for line in lines {
            let mut cells: Vec<&str> = line.split_whitespace().collect();
            if line.starts_with(' ') {
                cells.insert(0, host);
            }
            host = cells.first().copied().unwrap_or(host);
            rows.extend((cells.len() > 2 && cells[1].parse::<u32>().is_ok()).then_some(cells));
        }
        let places = rows.iter().enumerate().map(|(place, row)| ((row[0], row[1]), place)).collect();
        Self { headings, rows, places }
    }

    /// A cell of the GPU that a row of any table is about.
    pub(crate) fn cell(&self, gpu: &[&'a str], heading: &str) -> Option<&'a str> {
        let column = self.headings.iter().position(|own| own.eq_ignore_ascii_case(heading))?;
        values::present(self.rows[*self.places.get(&(gpu[0], gpu[1]))?].get(column)?)
    }
}

/// Each host's GPUs, from `bhosts -gpu -w`, `lsload -gpuload -w` and `lshosts -gpu -w`.
pub(crate) fn gpus<'a>(jobs: &'a str, load: &'a str, hardware: &'a str) -> HashMap<&'a str, Vec<NodeGpus>> {
    let [jobs, load, hardware] = [jobs, load, hardware].map(GpuTable::read);
    let listed = [&jobs, &load, &hardware].into_iter().find(|table| !table.rows.is_empty()).unwrap_or(&jobs);
    let mut hosts = HashMap::<&str, Vec<NodeGpus>>::new();
    for gpu in &listed.rows {
        let mut one =
            NodeGpus::new(listed.cell(gpu, "MODEL").or(listed.cell(gpu, "gpu_model")).unwrap_or_default(), 0);
        one.memory = load.cell(gpu, "gpu_mtotal").and_then(values::size);
        one.vendor = hardware.cell(gpu, "vendor").and_then(|vendor| vendor.parse().ok());
        one.capability = hardware
            .cell(gpu, "gpu_factor")
            .filter(|factor| factor.contains('.') && *factor != "0.0")
            .and_then(|factor| factor.parse().ok());
        let cards = hosts.entry(gpu[0]).or_default();
        let place = cards.iter().position(|card| card.card == one.card).unwrap_or_else(|| {
            cards.push(one.clone());
            cards.len() - 1
        });
        cards[place].memory = cards[place].memory.min(one.memory);
        cards[place].total += 1;
        cards[place].used += u32::from(jobs.cell(gpu, "NJOBS").is_some_and(|count| count != "0"));
    }
    hosts
}

pub(crate) fn node(row: &Row) -> Node {
    let mut node = Node::new(&row.host_name, row.max.parse().unwrap_or(0));
    node.cpus_used = row.njobs.parse().unwrap_or(0);
    node.state = match row.status.as_str() {
        "ok" | "closed" | "closed_Full" | "closed_Busy" | "closed_Excl" | "closed_Cu_excl" => NodeState::Up,
        "closed_Power" | "closed_RC" => NodeState::PoweredOff,
        "unavail" | "unreach" | "closed_LIM" => NodeState::Down,
        _ => NodeState::Drained,
    };
    node.reason = (node.state != NodeState::Up).then(|| row.status.clone());
    node
}

pub(crate) fn queue(row: &Row, defaults: &str) -> Queue {
    let mut queue = Queue::new(&row.queue_name);
    (queue.is_open, queue.is_default) =
        (row.status.starts_with("Open"), defaults.split_whitespace().next() == Some(&row.queue_name));
    queue
}

/// The hosts that a queue's list means. `None` where that is all of them, or cannot be told.
fn members<'a>(
    list: &'a str,
    groups: &HashMap<&str, Vec<&'a str>>,
    known: &HashSet<&'a str>,
) -> Option<HashSet<&'a str>> {
    let (mut hosts, mut excluded) = (HashSet::new(), HashSet::new());
    for word in values::present(list)?.split_whitespace() {
        // A name may end in a preference such as `+2`, and a group's in `/`.
        let name = word.split('+').next()?.trim_end_matches('/');
        let (set, name) = match name.strip_prefix('~') {
            Some(name) => (&mut excluded, name),
            None => (&mut hosts, name),
        };
        match groups.get(name) {
            Some(group) => set.extend(group),
            None if matches!(name, "all" | "others") => set.extend(known),
            None => _ = set.insert(name),
        }
    }
    hosts.retain(|host| !excluded.contains(host));
    hosts.iter().all(|host| known.contains(host)).then_some(hosts)
}

/// The other words of each row by its first, without brackets.
fn by_first_word<'a>(rows: impl Iterator<Item = &'a str>) -> HashMap<&'a str, Vec<&'a str>> {
    let mut table = HashMap::new();
    for row in rows {
        let mut words =
            row.split_whitespace().map(|word| word.trim_matches(['(', ')'])).filter(|word| !word.is_empty());
        if let Some(first) = words.next() {
            table.insert(first, words.collect());
        }
    }
    table
}

/// The hosts of each group. A row may end with the group's administrators, in brackets.
fn host_groups(text: &str) -> HashMap<&str, Vec<&str>> {
    by_first_word(text.lines().map(|row| row.split_once('(').map_or(row, |(hosts, _)| hosts)))
}

impl Lsf {
    async fn rows(&self, name: &str, fields: &str) -> Result<Vec<Row>> {
        let condensed = (name == "bhosts").then_some("-X");
        values::records(name, &self.ask(name, condensed.into_iter().chain(["-o", fields, "-json"])).await?)
    }

    /// Older releases lack some tables, but an outage must not read as a cluster with no GPUs.
    async fn table(&self, name: &str, args: &[&str]) -> Result<String> {
        match self.text(name, args).await {
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Timeout) => Err(error),
            text => Ok(text.unwrap_or_default()),
        }
    }

    pub(crate) async fn read_nodes(&self) -> Result<Vec<Node>> {
        let (hosts, hardware, gpu_jobs, gpu_load, gpu_hardware, groups, queues) = tokio::try_join!(
            self.rows("bhosts", "host_name status max njobs"),
            self.table("lshosts", &["-w"]),
            self.table("bhosts", &["-gpu", "-w"]),
            self.table("lsload", &["-gpuload", "-w"]),
            self.table("lshosts", &["-gpu", "-w"]),
            self.table("bmgroup", &["-r", "-w"]),
            async { Ok(self.rows("bqueues", "queue_name hosts").await.unwrap_or_default()) },
        )?;
        let (hardware, groups, mut gpus) = (
            by_first_word(hardware.lines()),
            host_groups(&groups),
            gpus(&gpu_jobs, &gpu_load, &gpu_hardware),
        );
        let known = hosts.iter().map(|row| row.host_name.as_str()).collect();
        let queues: Vec<_> =
            queues.iter().map(|row| (&row.queue_name, members(&row.hosts, &groups, &known))).collect();
        let complete = |row: &Row| {
            let (mut node, name) = (node(row), row.host_name.as_str());
            if let Some([_, _, _, cpus, memory, _, _, resources @ ..]) = hardware.get(name).map(Vec::as_slice)
            {
                node = node.features(resources.iter().copied());
                (node.cpus, node.memory) = (node.cpus.max(cpus.parse().unwrap_or(0)), values::size(memory));
            }
            node.queues = queues
                .iter()
                .filter(|(_, hosts)| hosts.as_ref().is_none_or(|hosts| hosts.contains(name)))
                .map(|(queue, _)| (*queue).clone())
                .collect();
            node.gpus = gpus.remove(name).unwrap_or_default();
            node
        };
        Ok(hosts.iter().map(complete).collect())
    }

    pub(crate) async fn read_queues(&self) -> Result<Vec<Queue>> {
        let settings = self.settings().await?;
        let callers = async {
            let args = ["-u", &settings.caller.name, "-o", "queue_name", "-json"];
            values::records::<Row>("bqueues", &self.ask("bqueues", args).await.ok()?).ok()
        };
        let (rows, callers) = tokio::join!(self.rows("bqueues", "queue_name status"), callers);
        let with_access = |row: &Row| {
            let is_allowed =
                callers.as_ref().is_none_or(|own| own.iter().any(|own| own.queue_name == row.queue_name));
            queue(row, settings.default_queues()).access(if is_allowed {
                QueueAccess::Allowed
            } else {
                QueueAccess::Denied
            })
        };
        Ok(rows?.iter().map(with_access).collect())
    }
}
