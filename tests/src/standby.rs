//! A cluster whose controller has a standby.

use serde_json::Value;

use crate::{Lab, Vm, wait_for};

impl Lab {
    /// Every controller that there has been, oldest first.
    pub fn controllers_ever(&self) -> Vec<Vm> {
        self.json::<Vec<Vm>>(&["vms", "--all"]).into_iter().filter(|vm| vm.role == "controller").collect()
    }

    /// The id of the controller that was last promoted. `None` while that does not run.
    pub fn primary(&self) -> Option<u32> {
        let script = ". /var/lib/one-context/context.sh; echo $STATE_DISKS_MIRRORED_ON";
        let said = self.attempt(&["exec", "controller", "--", "sh", "-c", script]).stdout;
        String::from_utf8_lossy(&said).trim().parse().ok()
    }

    /// The standby's id, if the primary says that it could take over.
    pub fn ready_standby(&self) -> Option<u32> {
        let status = self.attempt(&["exec", "controller", "--", "oneburst", "status", "--json"]).stdout;
        let standby = serde_json::from_slice::<Value>(&status).ok()?["standby"].take();
        Some(standby["vm"].as_u64().filter(|_| standby["state"] == "ready")? as u32)
    }

    /// Waits for a standby that is newer than that VM.
    #[track_caller]
    pub fn wait_for_a_standby_after(&self, vm: u32) -> u32 {
        wait_for("a standby that is ready", || self.ready_standby().filter(|standby| *standby > vm))
    }

    /// What the lab's mirror has seen that real DRBD would not have kept the data through.
    pub fn wrong_promotions(&self) -> Vec<String> {
        let logs: String = self.controllers_ever().iter().map(|vm| self.log(vm.id)).collect();
        logs.lines().filter(|line| line.contains("was promoted wrongly")).map(str::to_owned).collect()
    }

    /// How many of the first cloud's images, tokens and claims to an epoch are the cluster's.
    #[track_caller]
    pub fn holdings(&self) -> [usize; 3] {
        let own = |method| self.call_oned(method, &["-2", "-1", "-1"]);
        [
            own("one.imagepool.info").matches("<NAME>oneburst-one (").count(),
            self.call_oned("one.user.info", &["-1"]).matches("<LOGIN_TOKEN>").count(),
            own("one.templatepool.info").matches("<NAME>oneburst-one (epoch").count(),
        ]
    }
}
