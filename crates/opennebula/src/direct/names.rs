//! The names by which a cluster knows its own VMs and tokens among the others of an account.
//!
//! A VM's name here is always the one that it was made with, as a [`Roster`](crate::direct::Roster) gives it.

use oneburst_model::{CONTROLLER_ROLE, PoolName, ServiceId, VmId};

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// 256 random bits, in hexadecimal.
pub fn random_text() -> String {
    hex::encode(random::<32>())
}

/// Nine digits, so that no cluster's id begins another's.
pub fn new_cluster_id() -> ServiceId {
    ServiceId(100_000_000 + u32::from_le_bytes(random()) % 900_000_000)
}

/// What the name of every VM and every token of the cluster begins with.
pub fn prefix(cluster: ServiceId) -> String {
    format!("oneburst-{cluster}-")
}

pub fn controller(cluster: ServiceId) -> String {
    prefix(cluster) + CONTROLLER_ROLE
}

/// `number` is the request's key, which no other VM of the cluster has had in any cloud.
pub fn worker(cluster: ServiceId, pool: &PoolName, number: VmId) -> String {
    format!("{}{pool}-{number}", prefix(cluster))
}

/// The pool and the number in a VM's name, if that is the name of a worker of this cluster.
pub fn parse_worker(cluster: ServiceId, name: &str) -> Option<(PoolName, VmId)> {
    let (pool, number) = name.strip_prefix(&prefix(cluster))?.rsplit_once('-')?;
    Some((pool.parse().ok()?, number.parse().ok()?))
}

/// Who has made a token. The client chooses a token's value, so `destroy` can tell a cluster's from all others.
#[derive(Clone, Copy)]
pub enum Maker {
    Deploy,
    Controller,
    /// The controller has made it for its standby.
    Standby,
}

impl Maker {
    pub fn new_token(self, cluster: ServiceId) -> String {
        self.prefix(cluster) + &random_text()
    }

    pub fn has_made(self, cluster: ServiceId, token: &str) -> bool {
        token.starts_with(&self.prefix(cluster))
    }

    fn prefix(self, cluster: ServiceId) -> String {
        let mark = match self {
            Self::Deploy => "d-",
            Self::Controller => "c-",
            Self::Standby => "s-",
        };
        prefix(cluster) + mark
    }
}

/// A controller that could have a standby puts its VM's id in its tokens.
pub fn controllers_token(cluster: ServiceId, controller: Option<VmId>) -> String {
    let id = controller.map(|id| format!("{id}-")).unwrap_or_default();
    Maker::Controller.prefix(cluster) + &id + &random_text()
}

/// The VM that [`controllers_token`] was given.
pub fn controller_in(cluster: ServiceId, token: &str) -> Option<VmId> {
    token.strip_prefix(&Maker::Controller.prefix(cluster))?.split_once('-')?.0.parse().ok()
}

/// Whether a controller may revoke the token as its own or a predecessor's. A former primary that wakes from a pause
/// does not know yet that it has a successor.
pub fn is_controllers_to_revoke(cluster: ServiceId, controller: Option<VmId>, token: &str) -> bool {
    Maker::Controller.has_made(cluster, token) && (controller.is_none() || controller_in(cluster, token) <= controller)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_revokes_its_predecessors_tokens_and_never_its_successors() {
        let cluster = ServiceId(123_456_789);
        let revokes = |controller: Option<u32>, maker: Option<u32>| {
            is_controllers_to_revoke(cluster, controller.map(VmId), &controllers_token(cluster, maker.map(VmId)))
        };
        assert!([None, Some(9), Some(10)].into_iter().all(|maker| revokes(Some(10), maker) && revokes(None, maker)));
        assert!(!revokes(Some(10), Some(11)) && !revokes(Some(9), Some(10)));
        assert!(Maker::Controller.has_made(cluster, &controllers_token(cluster, Some(VmId(9)))));
        assert!(!is_controllers_to_revoke(cluster, None, &Maker::Standby.new_token(cluster)));
    }

    #[test]
    fn only_a_name_with_the_clusters_id_a_pool_and_a_number_is_a_workers() {
        let (cluster, pool) = (ServiceId(123_456_789), "gpu_2".parse().unwrap());
        assert_eq!(parse_worker(cluster, &worker(cluster, &pool, VmId(7))), Some((pool.clone(), VmId(7))));
        let others = [controller(cluster), worker(ServiceId(123_456_780), &pool, VmId(7)), "gpu_2-7".to_owned()];
        assert!(others.iter().all(|name| parse_worker(cluster, name).is_none()));
    }
}
