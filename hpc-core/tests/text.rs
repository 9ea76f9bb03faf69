//! Properties of the parsers and of quoting.

use std::time::Duration;

use hpc_core::{Array, JobId, Memory, Profile, backend::shell, hostlist, units};
use proptest::prelude::*;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn bash_reads_quoted_words_as_they_were(words in prop::collection::vec("([\\x01-\\x7f]|'|\\\\|\\$\\(|\\PC){0,10}", 1..8)) {
        let line = format!("printf '%s\\0' {}", shell::join(&words));
        prop_assert!(!line.contains('\n'));
        let output = std::process::Command::new("bash").args(["-c", &line]).output().unwrap().stdout;
        prop_assert_eq!(String::from_utf8(output).unwrap(), words.join("\0") + "\0");
    }

    #[test]
    fn folding_keeps_the_hosts(hosts in prop::collection::btree_set("(n|gpu-|r1n)[0-9]{0,3}", 0..40)) {
        let mut expanded = hostlist::expand(&hostlist::fold(&hosts)).unwrap();
        expanded.sort();
        prop_assert_eq!(expanded, Vec::from_iter(hosts));
    }

    #[test]
    fn values_are_read_as_they_are_written(bytes: u64, seconds in 0..1u64 << 40, indices in prop::collection::btree_set(0..60u32, 1..30)) {
        prop_assert_eq!(Memory::bytes(bytes).to_string().parse(), Ok(Memory::bytes(bytes)));
        prop_assert_eq!(units::parse_duration(&units::format_duration(Duration::from_secs(seconds))), Ok(Duration::from_secs(seconds)));
        prop_assert_eq!(Array::of(indices.iter().copied()).to_string().parse::<Array>().unwrap().indices(), Vec::from_iter(indices));
    }

    #[test]
    fn whatever_is_read_stays_within_its_limits(text in "([0-9]{1,21}|[-\\[\\],:%_;.GMhé ]|n){0,9}") {
        prop_assert!(hostlist::expand(&text).map_or(0, |hosts| hosts.len()) <= hostlist::MAX_HOSTS);
        prop_assert!(text.parse::<Array>().ok().and_then(|array| array.indices().pop()) <= Some(Array::MAX_INDEX));
        prop_assert!(text.parse::<JobId>().map_or(1, |id| id.number()) > 0);
        prop_assert!(text.parse::<Memory>().is_err() || units::parse_duration(&text).is_err() || text.contains('M'));
    }
}

#[test]
fn a_profile_from_windows_reads_like_a_clean_one() {
    let clean = "account = \"a\"\n\n[gpus]\noption = \"gres\"\n";
    assert_eq!(
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).parse::<Profile>().unwrap(),
        clean.parse().unwrap()
    );
    assert!(
        format!("{clean}qeue = \"gpu\"").parse::<Profile>().unwrap_err().cause_text().starts_with("line 5: ")
    );
}
