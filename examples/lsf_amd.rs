//! LSF does not see the new AMD cards. These are the things to check; none of them is a sure cure.

use hpc_lsf::Lsf;

#[tokio::main]
async fn main() {
    for finding in Lsf::new().doctor().await {
        println!("{finding}");
    }
}
