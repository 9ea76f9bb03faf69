//! The scheduler runs these in order, and cancels the branch that is not taken.

use hpc_sdk::prelude::*;

#[tokio::main]
async fn main() -> hpc_sdk::Result<()> {
    let cluster = hpc_sdk::connect().await?;
    let step = |name: &str| JobSpec::new("true").name(name).stdout("/dev/null");

    // Held until the rest is queued, since a condition that has already failed is refused.
    let train = cluster.submit(step("train").hold(true)).await?;
    let evaluate = cluster.submit(step("evaluate").after(&train)).await?;
    let alert = cluster.submit(step("alert").depends_on(&train, Condition::Failed)).await?;
    train.release().await?;

    println!("evaluate: {}, alert: {}", evaluate.wait().await?, alert.wait().await?);
    Ok(())
}
