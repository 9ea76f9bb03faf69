//! What the commands and slurmrestd say of jobs, with no client in between.

use hpc_sdk::{Action, Control, Family, JobQuery, JobRecord, Submission, prelude::*};

use crate::{Lab, release};

/// The backend for the commands, and the one for REST.
fn backends(lab: &Lab) -> [Box<dyn Scheduler>; 2] {
    let commands = lab.variable("PATH").split(':').next().unwrap();
    [
        Box::new(Slurm::new().commands_in(commands).config_file(lab.variable("SLURM_CONF"))),
        Box::new(SlurmRest::new(lab.variable("SLURMRESTD_URL")).token(Token::from_file(lab.path("token")))),
    ]
}

fn sbatch(lab: &Lab, options: &str) -> JobId {
    lab.out(&format!("sbatch --parsable -o /dev/null {options}")).parse().unwrap()
}

async fn live(backend: &dyn Scheduler, id: &JobId) -> JobRecord {
    backend.jobs(&JobQuery::ids([id])).await.unwrap().records.remove(0)
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn the_dependent_of_a_cancelled_waiting_task_is_cancelled() {
    let lab = Lab::up("");
    for (backend, is_rest) in backends(&lab).iter().zip([false, true]) {
        let array = sbatch(&lab, "--hold --array=0-3 --wrap true");
        let mut dependents = Vec::new();
        for index in [0, 1] {
            let spec = lab.shell("true").after(array.task(index));
            let submission = Submission::resolve(spec, Family::Slurm, &Profile::default(), None).unwrap();
            dependents.push(backend.submit(&submission).await.unwrap().id);
        }
        if is_rest && release() != "22.05" {
            let cancel = Control::new(Action::Cancel, [array.task(1)]);
            assert_eq!(backend.control(&cancel).await.unwrap(), [Ok(())]);
        } else {
            lab.out(&format!("scancel {array}_1"));
        }
        assert_eq!(live(&**backend, &array.task(0)).await.state, JobState::Held);
        lab.out(&format!("scontrol release {array}_0"));
        for (id, state) in dependents.iter().zip([JobState::Completed, JobState::Cancelled]) {
            lab.until(&format!("[ -z \"$(squeue -h -j {id})\" ]"));
            assert_eq!(live(&**backend, id).await.state, state, "by REST: {is_rest}");
        }
    }
}
