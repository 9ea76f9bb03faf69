//! `hpc status`: a list of jobs.

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    time::{Duration, SystemTime},
};

use hpc_sdk::{JobId, JobRecord, Result};
use serde_json::Value;

use crate::{
    args::StatusArgs,
    clients::Clients,
    output::{self, Output, job_table, remark, table},
    pick::{DAY, Pick, Picked},
};

/// How often `--watch` asks, unless the profile has its own `poll_interval`.
const WATCH_EVERY: Duration = Duration::from_secs(5);

struct Status<'a> {
    clients: &'a Clients,
    pick: Pick,
    has_row_for_each_task: bool,
    out: Output,
}

pub(crate) async fn status(clients: &Clients, mut pick: Pick, args: &StatusArgs, out: Output) -> Result<u8> {
    if pick.filter.name.is_some() || pick.filter.states.iter().any(|state| state.is_final()) {
        pick.look_back(DAY);
    }
    let mut status = Status { clients, has_row_for_each_task: args.tasks || pick.names_a_task(), pick, out };
    let mut picked = status.records().await?;
    if picked.found.is_empty() && status.pick.label_alone().is_some() {
        return Err(status.pick.nothing_found());
    }
    if args.watch {
        return status.watch(picked).await;
    }
    if out.json {
        return output::lines(picked.found.iter().map(output::job_object)).map(|()| picked.code);
    }
    if picked.found.is_empty() && status.pick.is_empty() {
        status.pick.look_back(DAY);
        // The queue has answered, so accounting that is away is no reason to fail.
        picked.found = status.records().await.map(|past| past.found).unwrap_or_default();
        let more = if picked.found.is_empty() {
            "--since looks into the past"
        } else {
            "these ended in the last day"
        };
        remark(format_args!("you have no job in the queue; {more}"));
    } else if picked.found.is_empty() && picked.code == 0 {
        remark(format_args!("no job fits; --since looks further back"));
    }
    if !picked.found.is_empty() {
        table::print_styled(&status.table(&picked.found))?;
    }
    if status.pick.is_empty() && io::stdout().is_terminal() {
        remark(format_args!("--since 1d adds jobs that ended earlier, and --tasks unfolds arrays"));
    }
    Ok(picked.code)
}

impl Status<'_> {
    async fn records(&self) -> Result<Picked<JobRecord>> {
        let mut picked = self.pick.records(self.clients, !self.out.json).await?;
        if (self.out.json || self.has_row_for_each_task) && !self.pick.has_ids() {
            self.clients.describe(&mut picked.found).await;
        }
        Ok(picked)
    }

    fn table(&self, records: &[JobRecord]) -> String {
        let table = if self.has_row_for_each_task { job_table::each_task } else { job_table::folded };
        table(records, SystemTime::now()).render(table::terminal_width())
    }

    async fn watch(&self, mut picked: Picked<JobRecord>) -> Result<u8> {
        let limits = &self.clients.cluster.profile().limits;
        let pause = if limits.is_poll_interval_strict() { limits.poll_interval } else { WATCH_EVERY };
        let mut screen = Screen::default();
        loop {
            // A screen may have no room for them all.
            if self.has_row_for_each_task {
                picked.found.sort_by_key(|record| record.state.is_final());
            }
            let has_ended = picked.found.iter().all(|record| record.state.is_final());
            let is_read = match table::terminal() {
                _ if self.out.json => screen.print_changes(&picked.found)?,
                Some((_, height)) => {
                    screen.redraw(&self.table(&picked.found), if has_ended { usize::MAX } else { height })?
                }
                None => table::print_styled(&(self.table(&picked.found) + "\n"))?,
            };
            if has_ended || !is_read {
                return Ok(picked.code);
            }
            picked = loop {
                tokio::time::sleep(pause).await;
                match self.records().await {
                    Ok(now) if now.code <= picked.code => break now,
                    Err(error) if !error.is_temporary() => return Err(error),
                    Err(error) => remark(format_args!("still waiting: {}", error.cause_text())),
                    Ok(_) => {}
                }
                screen.lines = 0;
            };
        }
    }
}

/// What `--watch` has shown.
#[derive(Default)]
struct Screen {
    lines: usize,
    objects: HashMap<JobId, Value>,
}

impl Screen {
    /// Writes over the last table, and leaves what is above it alone.
    fn redraw(&mut self, table: &str, height: usize) -> Result<bool> {
        if self.lines > 0 {
            output::print(&format!("\x1b[{}F\x1b[J", self.lines))?;
        }
        let (all, room) = (table.lines().count(), height.saturating_sub(2).max(1));
        let mut text: String = table.split_inclusive('\n').take(room).collect();
        if all > room {
            text += &format!("and {} more\n", all - room);
        }
        self.lines = text.lines().count();
        table::print_styled(&text)
    }

    fn print_changes(&mut self, records: &[JobRecord]) -> Result<bool> {
        let mut text = String::new();
        for record in records {
            let object = output::job_object(record);
            if self.objects.get(&record.id) != Some(&object) {
                text += &format!("{object}\n");
                self.objects.insert(record.id.clone(), object);
            }
        }
        output::write(&mut io::stdout(), text.as_bytes())
    }
}
