//! Which clusters get data disks.

use crate::{Config, SlurmKind, State};

impl Config {
    /// The disks that a new cluster gets. `None` for a throwaway cluster, and on a site's own Slurm.
    pub fn data_disks(&self) -> Option<State> {
        let state = self.state.clone().unwrap_or_default();
        (state.keep && self.slurm_kind() == SlurmKind::Managed).then_some(state)
    }
}

#[cfg(test)]
mod tests {
    use crate::ClusterFile;

    #[test]
    fn a_cluster_has_disks_unless_its_file_opts_out() {
        let has_disks = |file: &str| ClusterFile::parse(file).unwrap().config.data_disks().is_some();
        assert!(["", "[state]", "state.keep = 'YES'"].into_iter().all(has_disks));
        assert!(!["state.keep = false", "state.keep = ' no '", "[clouds.a]\n[attach]"].into_iter().any(has_disks));
    }
}
