//! The parts of a VM's whole record that tell of its disks, as oned and OneGate's extended view show them.

use serde_json::{Value as Json, json};

use super::oned::Oned;
use super::vm::Vm;
use crate::{DatastoreKind, Disk};

impl Oned {
    /// Every number is text. As in OneGate's JSON, a list of one is that one alone, and an empty one is left out.
    pub fn add_disks_to_record(&self, record: &mut Json, vm: &Vm) {
        let disks = vm.disks.iter().enumerate().map(|(index, disk)| self.disk_record(vm, index, disk));
        set_list(&mut record["TEMPLATE"], "DISK", disks);
        let scheduled = self.scheduled_backups.values().filter(|action| action.vm == vm.id);
        set_list(&mut record["TEMPLATE"], "SCHED_ACTION", scheduled.map(|action| json!(action.fields)));
        record["BACKUPS"] = json!({ "BACKUP_CONFIG": vm.backup_config, "BACKUP_IDS": {} });
        let backups = self.backups_of(vm.id).into_iter().map(|id| json!(id.to_string()));
        set_list(&mut record["BACKUPS"]["BACKUP_IDS"], "ID", backups);

        record["STIME"] = json!((self.epoch + vm.created.as_secs()).to_string());
        record["HISTORY_RECORDS"] = json!({});
        if vm.has_had_a_host() {
            let [prolog, epilog] = [vm.prolog, vm.epilog].map(|times| times.map(|time| time.to_string()));
            let host = if vm.host == 0 { "localhost".to_owned() } else { format!("host{}", vm.host) };
            record["HISTORY_RECORDS"]["HISTORY"] = json!({
                "SEQ": "0", "HOSTNAME": host, "HID": vm.host.to_string(), "CID": "0", "DS_ID": "0", "ACTION": vm.action.to_string(),
                "PSTIME": prolog[0], "PETIME": prolog[1], "ESTIME": epilog[0], "EETIME": epilog[1],
            });
        }
    }

    fn disk_record(&self, vm: &Vm, index: usize, disk: &Disk) -> Json {
        let mut fields = json!({
            "DISK_ID": index.to_string(), "IMAGE_ID": disk.image.to_string(), "SIZE": self.size_of(disk).to_string(),
        });
        if let Some(Some(target)) = vm.targets.get(index) {
            fields["TARGET"] = json!(target);
        }
        if let Some(Some(name)) = vm.image_names.get(index) {
            fields["IMAGE"] = json!(name);
        }
        if let Some(image) = self.images.get(&disk.image) {
            let is_shared = self.datastore(image.datastore).is_some_and(|ds| ds.kind == DatastoreKind::Shared);
            fields["DATASTORE_ID"] = json!(image.datastore.to_string());
            fields["LN_TARGET"] = json!(if is_shared { "NONE" } else { "SYSTEM" });
            fields["TM_MAD"] = json!(if is_shared { "shared" } else { "local" });
        }
        if disk.persistent_mib.is_some() {
            fields["PERSISTENT"] = json!("YES");
        }
        fields
    }
}

fn set_list(parent: &mut Json, key: &str, items: impl Iterator<Item = Json>) {
    match &items.collect::<Vec<_>>()[..] {
        [] => {}
        [only] => parent[key] = only.clone(),
        several => parent[key] = json!(several),
    }
}
