use std::collections::HashMap;

use hpc_core::{Error, Memory, Node, Queue, Result, runner::Command};

use super::{Slurm, rows::Mark};
use crate::{
    access::{self, Association, Lists, Partition},
    gres, values,
};

pub(crate) const FIELDS: [&str; 9] = [
    "NodeList",
    "Partition",
    "StateComplete",
    "CPUsState",
    "Memory",
    "Gres",
    "GresUsed",
    "Features",
    "Reason",
];

impl Slurm {
    pub(super) async fn read_nodes(&self) -> Result<Vec<Node>> {
        let mark = Mark::new();
        let args = ["--all".into(), "--Node".into(), format!("--Format={}", mark.format(&FIELDS))];
        nodes(&self.read(self.prepare("sinfo", None, args)).await?.text(), &mark)
    }

    pub(super) async fn read_queues(&self) -> Result<Vec<Queue>> {
        let all =
            self.read(self.prepare("scontrol", None, ["--all", "--oneliner", "show", "partition"])).await?;
        let all = partitions(&all.text());
        let mut visible = None;
        // Unless asked for all, the controller leaves out those that are for other groups.
        if all.iter().any(|partition| partition.is_for_some_users)
            && let Ok(own) =
                self.read(self.prepare("scontrol", None, ["--oneliner", "show", "partition"])).await
        {
            visible = Some(Vec::from_iter(
                partitions(&own.text()).into_iter().map(|partition| partition.queue.name),
            ));
        }
        let own = match all.iter().any(Partition::needs_associations) {
            true => self.associations().await.unwrap_or_default(),
            false => Vec::new(),
        };
        Ok(all.into_iter().map(|partition| partition.into_queue(visible.as_deref(), &own)).collect())
    }

    async fn associations(&self) -> Result<Vec<Association>> {
        let user = match self.token_owner() {
            Some(user) => user,
            None => self.read(Command::new("id", ["-un"])).await?.text().trim().to_owned(),
        };
        let ask = |fields: &str| {
            let args = [
                "--noheader",
                "--parsable2",
                "show",
                "user",
                &user,
                "withassoc",
                &format!("format={fields}"),
            ];
            self.read(self.prepare("sacctmgr", None, args))
        };
        const FIELDS: &str = "cluster,defaultaccount,account,qos,defaultqos";
        let output = match ask(&format!("{FIELDS},lineage")).await {
            Err(error) if error.reply().is_some_and(|reply| reply.contains("lineage")) => ask(FIELDS).await,
            output => output,
        }?;
        let association = |line: &str| {
            let [cluster, default, account, qos, default_qos, lineage @ ..] =
                &line.split('|').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            self.learnt.cluster.get().is_none_or(|own| own == cluster).then(|| Association {
                account: (*account).to_owned(),
                lineage: lineage.concat(),
                is_default: account == default,
                qos: access::names(qos),
                default_qos: values::owned(default_qos),
            })
        };
        Ok(output.text().lines().filter_map(association).collect())
    }
}

/// sinfo has a row for each node in each partition.
fn nodes(text: &str, mark: &Mark) -> Result<Vec<Node>> {
    let (mut nodes, mut places) = (Vec::<Node>::new(), HashMap::new());
    let cut_off = mark.rows(
        text,
        "NODELIST",
        |[name, partition, state, cpus, memory, configured, used, features, reason], cluster| {
            let place = *places.entry((cluster, name)).or_insert_with(|| {
                let count =
                    |place| cpus.split('/').nth(place).and_then(|count| count.parse().ok()).unwrap_or(0);
                let mut node = Node::new(name, count(3))
                    .features(values::present(features).into_iter().flat_map(|list| list.split(',')));
                (node.state, node.reason, node.cpus_used) =
                    (values::node_state(state), values::owned(reason), count(0));
                node.memory = memory.parse().ok().map(Memory::mib);
                node.gpus = gres::node_gpus(configured, used);
                nodes.push(node);
                nodes.len() - 1
            });
            nodes[place].queues.push(partition.trim_end_matches('*').to_owned());
        },
    );
    cut_off.map_or(Ok(nodes), |rest| Err(Error::protocol("sinfo's reply cannot be read", rest)))
}

fn partitions(text: &str) -> Vec<Partition> {
    let partition = |line: &str| {
        let field = |name: &str| line.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let (is_set, list) = (|name| field(name) == Some("YES"), |name| field(name).unwrap_or_default());
        let mut queue = Queue::new(field("PartitionName")?);
        (queue.is_default, queue.is_open) = (is_set("Default"), field("State") == Some("UP"));
        queue.nodes = field("TotalNodes").and_then(|count| count.parse().ok());
        queue.max_time = field("MaxTime").and_then(values::duration);
        Some(Partition {
            queue,
            is_set_apart: is_set("Hidden") || is_set("RootOnly") || is_set("ReqResv"),
            is_for_some_hosts: !access::names(list("AllocNodes")).is_empty(),
            is_for_some_users: !access::names(list("AllowGroups")).is_empty(),
            accounts: Lists::new(list("AllowAccounts"), list("DenyAccounts")),
            qos: Lists::new(list("AllowQos"), list("DenyQos")),
        })
    };
    text.lines().filter_map(partition).collect()
}
