//! Which partitions the caller may use. The commands and slurmrestd give the same facts.

use std::collections::BTreeSet;

use hpc_core::{Queue, QueueAccess, Restriction};

/// A partition's settings.
pub(crate) struct Partition {
    pub(crate) queue: Queue,
    /// Whether it is hidden, or for root or reservations alone.
    pub(crate) is_set_apart: bool,
    /// Whether it is for some groups alone.
    pub(crate) is_for_some_users: bool,
    /// Whether it takes jobs from some hosts alone.
    pub(crate) is_for_some_hosts: bool,
    pub(crate) accounts: Lists,
    pub(crate) qos: Lists,
}

/// The names that a partition allows, or else those that it denies.
pub(crate) struct Lists {
    allowed: Vec<String>,
    denied: Vec<String>,
}

/// One of the caller's accounts.
pub(crate) struct Association {
    pub(crate) account: String,
    /// Such as `/physics/optics/0-alice/`, from 23.11. A list that has an account has those below it too.
    pub(crate) lineage: String,
    pub(crate) is_default: bool,
    pub(crate) qos: Vec<String>,
    pub(crate) default_qos: Option<String>,
}

pub(crate) fn names(list: &str) -> Vec<String> {
    let is_a_name = |name: &&str| *name != "ALL" && crate::values::present(name).is_some();
    list.split(',').filter(is_a_name).map(str::to_ascii_lowercase).collect()
}

impl Lists {
    pub(crate) fn new(allowed: &str, denied: &str) -> Self {
        Self { allowed: names(allowed), denied: names(denied) }
    }

    fn is_empty(&self) -> bool {
        self.allowed.is_empty() && self.denied.is_empty()
    }

    /// Whether it takes something that goes by any of these names.
    fn takes<'a>(&self, mut own: impl Iterator<Item = &'a str>) -> bool {
        match self.allowed.is_empty() {
            true => !own.any(|name| self.denied.iter().any(|denied| denied == name)),
            false => own.any(|name| self.allowed.iter().any(|allowed| allowed == name)),
        }
    }
}

impl Association {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.lineage.split('/').chain([&*self.account])
    }

    fn usual_qos(&self) -> &str {
        match (&self.default_qos, &self.qos[..]) {
            (Some(name), _) | (None, [name]) => name,
            _ => "normal",
        }
    }
}

impl Partition {
    /// Whether the caller's accounts decide if it may be used.
    pub(crate) fn needs_associations(&self) -> bool {
        !self.accounts.is_empty() || !self.qos.is_empty()
    }

    /// `visible` has the partitions that the controller shows this user unless asked for all, if that is known.
    pub(crate) fn into_queue(self, visible: Option<&[String]>, own: &[Association]) -> Queue {
        let is_visible = visible.map(|names| names.contains(&self.queue.name));
        let access = if self.is_set_apart || is_visible == Some(false) {
            QueueAccess::Denied
        } else if self.is_for_some_hosts
            || (self.is_for_some_users && is_visible.is_none())
            || (self.needs_associations() && own.is_empty())
        {
            QueueAccess::Unknown
        } else {
            QueueAccess::Allowed
        };
        let mut queue = self.queue.access(access);
        let Some(default) = own.iter().find(|association| association.is_default).or(own.first()) else {
            return queue;
        };
        if !self.accounts.is_empty() {
            let taken = own.iter().filter(|association| self.accounts.takes(association.names()));
            let names = taken.map(|association| association.account.clone()).collect();
            queue.accounts = Some(Restriction::new(names, self.accounts.takes(default.names())));
        }
        if !self.qos.is_empty() {
            let takes = |name: &str| self.qos.takes([name].into_iter());
            let names = own.iter().flat_map(|association| &association.qos).filter(|name| takes(name));
            queue.qos = Some(Restriction::new(
                Vec::from_iter(BTreeSet::from_iter(names.cloned())),
                takes(default.usual_qos()),
            ));
        }
        queue
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partition(accounts: [&str; 2], qos: &str) -> Partition {
        Partition {
            queue: Queue::new("p"),
            is_set_apart: false,
            is_for_some_hosts: false,
            is_for_some_users: false,
            accounts: Lists::new(accounts[0], accounts[1]),
            qos: Lists::new(qos, ""),
        }
    }

    #[test]
    fn a_list_of_accounts_covers_those_below_them() {
        let own = [("lab", "/lab/0-u/", true), ("optics", "/physics/optics/0-u/", false)].map(
            |(account, lineage, is_default)| Association {
                account: account.into(),
                lineage: lineage.into(),
                is_default,
                qos: names("normal,long"),
                default_qos: None,
            },
        );
        let taken = |names: &str, by_default| Some(Restriction::new(super::names(names), by_default));
        for (lists, expected) in [
            (["ALL", ""], None),
            (["physics", ""], taken("optics", false)),
            (["owner", ""], taken("", false)),
            (["", "physics"], taken("lab", true)),
        ] {
            assert_eq!(partition(lists, "ALL").into_queue(None, &own).accounts, expected, "{lists:?}");
        }
        assert_eq!(partition(["", ""], "long,debug").into_queue(None, &own).qos, taken("long", false));
        assert_eq!(partition(["owner", ""], "").into_queue(None, &[]).access, QueueAccess::Unknown);
    }
}
