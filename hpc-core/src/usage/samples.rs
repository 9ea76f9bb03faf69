//! The running totals that `script/usage.sh` keeps on one node, for one attempt.

use std::{str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::Memory;

/// Linux counts CPU time in hundredths of a second, whatever the kernel's own clock.
const TICKS_A_SECOND: u32 = 100;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Samples {
    pub(crate) node: String,
    /// How long the attempt had run at the last sample.
    pub(crate) seconds: u64,
    /// How many of the job's GPUs could be read.
    pub(crate) cards: u32,
    /// How many of those have been seen at work.
    pub(crate) busy_cards: u32,
    pub(crate) is_shared: bool,
    /// Totals as they were at some times, the last of which is now.
    pub(crate) curve: Vec<Totals>,
    /// The most memory that was in use on one card, and that card's size.
    pub(crate) gpu_peak: Option<Memory>,
    pub(crate) gpu_size: Option<Memory>,
    pub(crate) cpu_time: Option<Duration>,
    /// The most host memory that the job's processes held together.
    pub(crate) peak: Option<Memory>,
    /// The host memory that the spec asked for on each node.
    pub(crate) asked: Option<Memory>,
}

/// The card-seconds for which the utilisation is known, and the same weighted by it in percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Totals(pub(crate) u64, pub(crate) u64);

impl Totals {
    /// The mean utilisation since earlier totals.
    fn mean_since(self, earlier: Self) -> Option<f64> {
        let seconds = self.0.checked_sub(earlier.0).filter(|seconds| *seconds > 0)?;
        Some((self.1.saturating_sub(earlier.1) as f64 / seconds as f64).min(100.0))
    }
}

fn field<T: FromStr>(line: &str, name: &str) -> Option<T> {
    line.split(' ').find_map(|field| field.strip_prefix(name)?.strip_prefix('='))?.parse().ok()
}

impl Samples {
    /// Reads `NAME=VALUE` words, and gives the attempt with them. A line that is still being written lacks its end.
    pub(crate) fn parse(line: &str) -> Option<(u32, Self)> {
        let line = line.strip_suffix(" end")?;
        let totals = |point: &str| {
            let (seconds, busy) = point.split_once(':')?;
            Some(Totals(seconds.parse().ok()?, busy.parse().ok()?))
        };
        let mib = |name| field::<u32>(line, name).map(|size| Memory::mib(size.into()));
        // No process at all is found where /proc hides them.
        let resident = field::<u64>(line, "resident").filter(|kib| *kib > 0);
        let samples = Self {
            node: field(line, "node")?,
            seconds: field(line, "seconds")?,
            cards: field(line, "cards")?,
            busy_cards: field(line, "busy_cards")?,
            is_shared: field::<u32>(line, "shared").is_some(),
            curve: field::<String>(line, "curve")?.split(',').filter_map(totals).collect(),
            gpu_peak: mib("peak"),
            gpu_size: mib("size"),
            cpu_time: resident
                .and(field(line, "ticks"))
                .map(|ticks| Duration::from_secs(ticks) / TICKS_A_SECOND),
            peak: resident.map(|kib| Memory::bytes(kib.saturating_mul(1024))),
            asked: mib("asked"),
        };
        Some((field(line, "attempt")?, samples))
    }

    /// The mean utilisation of its cards, in percent.
    pub(super) fn utilization(&self) -> Option<f64> {
        self.curve.last()?.mean_since(Totals::default())
    }

    /// The mean utilisation from each point of the curve to the next.
    pub(super) fn utilization_over_time(&self) -> impl Iterator<Item = f64> {
        let before = [Totals::default()].into_iter().chain(self.curve.iter().copied());
        self.curve.iter().zip(before).filter_map(|(totals, before)| totals.mean_since(before))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const LINE: &str = "attempt=1 node=a seconds=6 cards=2 busy_cards=1 shared= curve=4:0,12:600, peak=900 size=16384 \
                        ticks=250 resident=2048 asked= end";

    #[test]
    fn a_line_gives_means_and_peaks() {
        let (attempt, samples) = Samples::parse(LINE).unwrap();
        assert_eq!((attempt, samples.utilization()), (1, Some(50.0)));
        assert_eq!(samples.utilization_over_time().collect::<Vec<_>>(), [0.0, 75.0]);
        assert_eq!(
            (samples.cpu_time, samples.peak),
            (Some(Duration::from_millis(2500)), Some(Memory::mib(2)))
        );
        assert_eq!(
            (samples.gpu_peak, samples.asked, samples.is_shared),
            (Some(Memory::mib(900)), None, false)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_line_that_is_cut_short_is_not_read(length in 0..LINE.len()) {
            prop_assert_eq!(Samples::parse(&LINE[..length]), None);
        }

        #[test]
        fn any_totals_give_a_percentage(curve in "([0-9]{1,20}:[0-9]{1,20},){0,4}") {
            let (_, samples) = Samples::parse(&LINE.replace("4:0,12:600,", &curve)).unwrap();
            prop_assert!(samples.utilization_over_time().all(|mean| (0.0..=100.0).contains(&mean)));
        }
    }
}
