//! Distributed jobs.

use std::net::UdpSocket;

use crate::{
    BY_REST, Lab,
    common::{REPOSITORY, assert_has},
    conda_programs,
};

#[test]
#[ignore = "needs slurm-lab and PyTorch"]
fn pytorch_sums_over_four_ranks() {
    let (lab, conda) = (Lab::up("--no-accounting"), conda_programs());
    let program = format!("{REPOSITORY}/tests/common/all_reduce.py");
    for way in ["", BY_REST] {
        for how in [
            format!("--tasks 4 -- {conda}/python"),
            format!("--tasks-per-node 1 -- {conda}/torchrun --nproc-per-node 2"),
        ] {
            let sums = lab.out(&format!("{way} hpc run --distributed --nodes 2 {how} {program}"));
            assert_eq!(sums, ["sum 10"; 4].join("\n"));
        }
    }
    let from_manual =
        include_str!("../../docs/training.md").lines().find(|line| line.contains("-- torchrun"));
    let sums = lab.out(&format!("cp {program} train.py; PATH=$PATH:{conda} {}", from_manual.unwrap()));
    assert_eq!(sums, ["sum 10"; 4].join("\n"));
}

#[tokio::test]
#[ignore = "needs PyTorch"]
async fn pytorch_sums_over_four_local_ranks() {
    use hpc_sdk::prelude::*;

    let (folder, conda) = (tempfile::tempdir().unwrap(), conda_programs());
    let direct = JobSpec::new(format!("{conda}/python")).tasks(4);
    for spec in [direct, JobSpec::new(format!("{conda}/torchrun")).arg("--nproc-per-node=4")] {
        let spec = spec
            .arg(format!("{REPOSITORY}/tests/common/all_reduce.py"))
            .workdir(folder.path())
            .stderr("errors");
        let job = Client::new(Local::new().cpus(4)).submit(spec.distributed(true)).await.unwrap();
        assert!(job.wait().await.unwrap().is_success(), "{}", job.logs(Log::Stderr).await.unwrap());
        assert_eq!(job.logs(Log::Stdout).await.unwrap(), "sum 10\n".repeat(4));
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn ranks_are_spread_and_the_first_to_fail_is_named() {
    let lab = Lab::up("--no-accounting");
    lab.write("job.sh", "#!/bin/sh\n#SBATCH -N 2 --gpus-per-task=1 -n 4 -p gpu -C nvidia\necho $RANK $LOCAL_RANK $NODE_RANK $MASTER_ADDR $CUDA_VISIBLE_DEVICES\n");
    for way in ["", BY_REST] {
        let places = lab.out(&format!("{way} hpc run --distributed --script job.sh | sort"));
        assert_eq!(
            places,
            ["0 0 0", "1 1 0", "2 0 1", "3 1 1"].map(|place| format!("{place} 127.0.0.1 0,1")).join("\n")
        );

        // The others exit with a higher code as they are stopped.
        let ranks = "trap 'exit 200' TERM; [ $RANK = 2 ] && sleep 1 && exit 3; sleep 600 & wait";
        lab.write("ranks.sh", ranks);
        let id = lab.out(&format!("{way} hpc submit --distributed --nodes 2 --tasks 4 -- bash ranks.sh"));
        assert_eq!(lab.run(&format!("{way} timeout 60 hpc wait {id}")).code, 3);
        assert_has(&lab.out(&format!("{way} hpc why {id}")), &["rank 2 on cpu2 failed first", "code 3"]);
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn jobs_on_one_node_have_a_port_each_and_ranks_get_a_signal_once() {
    let lab = Lab::up("--no-accounting");
    let ports = "echo $MASTER_PORT >>ports; until [ $(wc -l <ports) = 8 ]; do sleep 0.2; done";
    lab.out(&format!("hpc submit --distributed --array 1-8 -- sh -c '{ports}' | xargs hpc wait"));
    assert_eq!(lab.out("sort -u ports | wc -l"), "8");

    for (name, action, number) in [("usr1", "signal USR1", "10"), ("term", "cancel", "15")] {
        let counter = format!("python3 {REPOSITORY}/tests/common/count_signals.py {name}");
        let id = lab.out(&format!("hpc submit --distributed --nodes 2 -- {counter}"));
        lab.until(&format!("test -e {name}0.ready -a -e {name}1.ready"));
        lab.run(&format!("hpc {action} {id}; hpc wait {id}"));
        assert_eq!([lab.read(&format!("{name}0")), lab.read(&format!("{name}1"))], [number; 2]);
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_wrong_card_on_another_node_starts_no_rank_there() {
    let mut lab = Lab::up("--no-accounting");
    let cards = "[ $SLURM_NODEID = 0 ] && size=81920 || size=4096\nfor i in 0 1 2 3; do echo \"$i, GPU-$i, Some card, $size, N/A\"; done";
    lab.put_on_path("nvidia-smi", &format!("#!/bin/sh\n{cards}\n"));
    let id = lab.out("hpc submit --distributed --nodes 2 --gpu-memory 12G -- sleep 600");
    let ended = &lab.json(&format!("hpc wait --json {id} || true"))[0];
    assert_eq!((&ended["start_failure"], &ended["failed_rank"]["rank"]), (&"gpu".into(), &1.into()));
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_warning_spares_the_wrapper_of_a_rank() {
    let lab = Lab::up("--no-accounting");
    let counter = format!("python3 {REPOSITORY}/tests/common/count_signals.py got");
    let id = lab.out(&format!(
        "hpc submit --distributed --nodes 2 --time 1h --warn USR1@1m -- bash -c '{counter}; echo done'"
    ));
    lab.until("test -e got0.ready -a -e got1.ready");
    lab.out(&format!("hpc signal USR1 {id}; hpc wait {id}"));
    assert_eq!(
        [lab.read("got0"), lab.read("got1"), lab.out(&format!("hpc logs {id}"))],
        ["10", "10", "done\ndone"]
    );
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_rank_that_never_starts_has_an_empty_log() {
    let lab = Lab::up("--no-accounting");
    let ranks = "--distributed --tasks 2 --stdout 'rank{rank}.log'";
    lab.out(&format!("hpc run {ranks} -- echo old"));
    let id = lab.out(&format!("hpc submit {ranks} --module missing -- echo new"));
    assert_eq!(lab.out(&format!("hpc wait {id} >/dev/null; hpc logs {id} --rank 1")), "");
}

#[test]
fn a_local_rank_that_has_saved_leaves_the_others_to_do_so() {
    let place = crate::common::Place::bare();
    place.write("rank", "trap 'sleep $((RANK * 2)); touch saved$RANK; exit' TERM; sleep 600 & wait");
    place.run("hpc run --time 5s --distributed --tasks 2 -- bash rank");
    assert_eq!(place.out("echo saved*"), "saved0 saved1");
}

#[test]
fn a_port_is_chosen_while_other_sockets_come_and_go() {
    let place = crate::common::Place::bare();
    let jobs = "for job in {1..20}; do hpc run --distributed --tasks 1 -- printenv MASTER_PORT; done";
    let ports = std::thread::scope(|scope| {
        let running = scope.spawn(|| place.out(jobs));
        while !running.is_finished() {
            let _sockets = [(); 3].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        }
        running.join().unwrap()
    });
    assert_eq!(ports.lines().filter(|port| port.parse::<u16>().is_ok()).count(), 20, "{ports}");
}
