//! What only the direct provider does. The other scenarios run on it too, with `ONEBURST_TEST_PROVIDER=direct`.

mod changes;
mod clouds;
mod failures;
mod identity;
mod parking;
mod requests;
mod scheduler;
mod tokens;
mod trust;

/// One cloud, and a pool that grows from zero and gives idle VMs back almost at once.
fn one_cloud(max: u32) -> String {
    format!("[clouds.home]\n[pools.worker]\nmax = {max}\nidle_timeout = \"2s\"\n")
}

fn two_clouds(max: u32) -> String {
    one_cloud(max).replace("[pools", "[clouds.partner]\n[pools")
}
