use std::{fmt, str::FromStr};

use crate::{Error, Result, text::serde_as_text};

/// The indices of a job array. Each task finds its own in `HPC_ARRAY_INDEX`.
///
/// ```
/// use hpc_core::Array;
///
/// assert_eq!(Array::new(100).max_running(8).to_string(), "0-99%8");
/// assert_eq!("1-5:2,9".parse::<Array>()?.indices(), [1, 3, 5, 9]);
/// # Ok::<(), hpc_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Array {
    runs: Vec<Run>,
    max_running: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Run {
    first: u32,
    last: u32,
    step: u32,
}

impl Array {
    /// The highest index, which is also the most that Slurm can be configured for.
    pub const MAX_INDEX: u32 = 4_000_000;

    /// Tasks 0 to `count - 1`.
    pub fn new(count: u32) -> Self {
        let run = count.checked_sub(1).map(|last| Run { first: 0, last, step: 1 });
        Self { runs: run.into_iter().collect(), max_running: None }
    }

    /// Tasks with these indices.
    pub fn of(indices: impl IntoIterator<Item = u32>) -> Self {
        // One more than can be valid is enough to be refused.
        let mut indices: Vec<u32> = indices.into_iter().take(Self::MAX_INDEX as usize + 2).collect();
        indices.sort_unstable();
        indices.dedup();
        let runs = indices.chunk_by(|a, b| a + 1 == *b);
        let runs = runs.map(|run| Run { first: run[0], last: run[run.len() - 1], step: 1 });
        Self { runs: runs.collect(), max_running: None }
    }

    /// Lets at most this many tasks run at once.
    pub fn max_running(self, limit: u32) -> Self {
        Self { max_running: Some(limit), ..self }
    }

    /// The most tasks that may run at once.
    pub fn throttle(&self) -> Option<u32> {
        self.max_running
    }

    /// The indices, in order.
    pub fn indices(&self) -> Vec<u32> {
        let of_run = |run: &Run| (run.first..=run.last.min(Self::MAX_INDEX)).step_by(run.step as usize);
        let mut indices: Vec<u32> = self.runs.iter().flat_map(of_run).collect();
        indices.sort_unstable();
        indices.dedup();
        indices
    }

    pub(crate) fn contains(&self, index: u32) -> bool {
        self.runs.iter().any(|run| {
            (run.first..=run.last).contains(&index) && (index - run.first).is_multiple_of(run.step)
        })
    }

    /// The indices as a scheduler takes them, each raised by `offset`, without the throttle.
    pub fn ranges(&self, offset: u32) -> String {
        let runs = self.runs.iter().map(|run| {
            match (run.first.saturating_add(offset), run.last.saturating_add(offset), run.step) {
                (first, last, _) if first == last => first.to_string(),
                (first, last, 1) => format!("{first}-{last}"),
                (first, last, step) => format!("{first}-{last}:{step}"),
            }
        });
        runs.collect::<Vec<_>>().join(",")
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let tasks: u64 = self.runs.iter().map(|run| u64::from((run.last - run.first) / run.step) + 1).sum();
        let refuse = |cause: String, hint| Err(Error::invalid("array", cause).with_hint(hint));
        if tasks == 0 {
            refuse("it has no tasks".into(), "give it at least one index")
        } else if tasks > u64::from(Self::MAX_INDEX) + 1 || self.runs.iter().any(|r| r.last > Self::MAX_INDEX)
        {
            refuse(format!("it goes past index {}", Self::MAX_INDEX), "split it into several arrays")
        } else if self.max_running == Some(0) {
            refuse("no task may run".into(), "allow at least one at a time, or leave the limit out")
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.ranges(0))?;
        self.max_running.iter().try_for_each(|limit| write!(f, "%{limit}"))
    }
}

/// Reads `0-9`, `1-99:2,200` or `0-999%50`.
impl FromStr for Array {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let array = parse(text).ok_or_else(|| {
            Error::invalid("array", format!("{text:?} is not a list of indices"))
                .with_hint("write it like 0-9, 1-99:2,200 or 0-999%50")
        })?;
        array.validate().map(|()| array)
    }
}

fn parse(text: &str) -> Option<Array> {
    let (runs, max_running) = match text.split_once('%') {
        Some((runs, limit)) => (runs, Some(limit.parse().ok()?)),
        None => (text, None),
    };
    let runs = runs.split(',').map(|run| {
        let (range, step) = run.trim().split_once(':').unwrap_or((run.trim(), "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let run = Run { first: first.parse().ok()?, last: last.parse().ok()?, step: step.parse().ok()? };
        (run.first <= run.last && run.step > 0).then_some(run)
    });
    Some(Array { runs: runs.collect::<Option<_>>()?, max_running })
}

serde_as_text!(Array);
