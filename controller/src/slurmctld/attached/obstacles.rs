//! What in the site's Slurm stands in the way of VMs, and the line that would cure each thing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use oneburst_cluster::{Attach, Config};
use oneburst_model::{PoolName, node_features};
use oneburst_slurm::{LiveConfig, Version};

use super::finding::{Finding, Level};
use super::own_file::{self, OwnFile, access};
use super::programs::{
    CONTAINER_PROGRAM_KEYS, JOB_PROGRAM_KEYS, OnVms, PlugStack, UPKEEP_PROGRAM_KEYS, container_lines, is_served,
    on_vms, setting_with_paths,
};
use super::site_conf::{INCLUDE_LINE, Line, OWN_FILE, SiteConf};

/// Debian gives its user `slurm` this uid on every machine.
const IMAGE_SLURM_UID: u32 = 64_030;
const MAX_NODES: u64 = 65_536;
/// The topic of the one obstacle under which VMs still work.
pub const ALL_NODES: &str = "all-nodes";
const RESTART: &str = "The change takes a restart of slurmctld and of every slurmd.";

pub struct Survey<'a> {
    pub config: &'a Config,
    pub attach: &'a Attach,
    pub site: &'a SiteConf,
    pub live: &'a LiveConfig,
    pub partitions: &'a [LiveConfig],
    /// oneburst's file as it is on the disk.
    pub own_file: &'a OwnFile,
}

impl Survey<'_> {
    /// The gravest first.
    pub fn findings(&self) -> Vec<Finding> {
        let single = [
            self.release(),
            self.other_file(),
            self.plugin("select-type", "SelectType", "select/cons_tres", "only that one takes nodes which come and go"),
            self.authentication(),
            self.tls(),
            self.switch(),
            self.node_count(),
            self.gres_types(),
            self.backup(),
            self.topology(),
            self.power_saving(),
            self.slurm_user(),
            self.slurmd_user(),
            self.ports(),
            self.include(),
            self.cloud_dns(),
            self.homes(),
            access::obstacle(self.config, self.site),
        ];
        let mut findings: Vec<_> = single.into_iter().flatten().collect();
        findings.extend([self.site_partitions(), self.clashes(), self.programs(), self.spank_plugins()].concat());
        findings.sort_by_key(|finding| finding.level);
        findings
    }

    fn set(&self, finding: Finding, key: &str, value: impl std::fmt::Display) -> Option<Finding> {
        Some(finding.with_line(self.site.file_of(key), format!("{key}={value}")))
    }

    fn add_option(&self, finding: Finding, key: &str, option: &str) -> Option<Finding> {
        self.set(finding, key, self.site.get(key).map_or_else(|| option.to_owned(), |now| format!("{now},{option}")))
    }

    fn release(&self) -> Option<Finding> {
        let site = Version::at_end_of(self.live.get("SLURM_VERSION")?).ok()?;
        let image = Version::new(self.attach.image_slurm.0, self.attach.image_slurm.1);
        if site < Version::OLDEST {
            let problem = format!("the site runs Slurm {site}, and oneburst needs {} or later", Version::OLDEST);
            return Some(Finding::obstacle("release", problem).advising("Upgrade Slurm."));
        }
        let finding = if !site.accepts(image) {
            let problem =
                format!("the site's slurmctld is of Slurm {site}, and takes no slurmd of the image's {image}");
            Finding::obstacle("release", problem)
                .advising("Give the pools an image with the site's release, or one of the three before it, and say so.")
        } else if site > image {
            let problem = format!(
                "the site runs Slurm {site} and the image {image}: batch jobs run on its VMs, but `srun` on the site's \
                 own hosts may fail to start tasks there"
            );
            Finding::new(Level::Warning, "release", problem).advising(
                "For interactive jobs and those that span both, give the pools an image with the site's release, and \
                 say so.",
            )
        } else {
            return None;
        };
        Some(finding.with_setting(format!("image_slurm = \"{site}\"")))
    }

    fn other_file(&self) -> Option<Finding> {
        let read = Path::new(self.live.get("SLURM_CONF")?);
        let problem = format!("slurmctld reads {}, and not {}", read.display(), self.site.path.display());
        let is_other = read.canonicalize().ok()? != self.site.path.canonicalize().ok()?;
        is_other.then(|| Finding::obstacle("slurm-conf", problem).with_setting(format!("slurm_conf = {read:?}")))
    }

    /// A key that is not set counts as `needed`.
    fn plugin(&self, topic: &'static str, key: &str, needed: &str, why: &str) -> Option<Finding> {
        let is_other = |value: &&str| value.rsplit('/').next() != needed.rsplit('/').next();
        match (self.site.get(key).filter(is_other), self.live.get(key).filter(is_other)) {
            (Some(other), _) => {
                let problem = format!("{key} is {other}, and must be {needed}: {why}");
                self.set(Finding::obstacle(topic, problem).advising(RESTART), key, needed)
            }
            (None, Some(other)) => {
                Some(Finding::obstacle(topic, format!("slurmctld still runs with {key}={other}")).advising(RESTART))
            }
            (None, None) => None,
        }
    }

    fn authentication(&self) -> Option<Finding> {
        let kind = if self.site.uses_auth_slurm() { "slurm" } else { "munge" };
        let why = "VMs are given one key, which is Munge's or that of auth/slurm";
        let problem = |key: &str, family: &str| self.plugin("authentication", key, &format!("{family}/{kind}"), why);
        if self.site.uses_auth_slurm() && self.site.get("CredType").is_none() {
            let finding = Finding::obstacle("authentication", format!("CredType is cred/munge by default: {why}"));
            return self.set(finding.advising(RESTART), "CredType", "cred/slurm");
        }
        problem("AuthType", "auth").or_else(|| problem("CredType", "cred"))
    }

    /// In 24.11, only slurmdbd's connections use TLS.
    fn tls(&self) -> Option<Finding> {
        let plugin = self.site.get("TLSType").filter(|plugin| !plugin.ends_with("none"))?;
        let release = Version::at_end_of(self.live.get("SLURM_VERSION")?).ok()?;
        if release <= Version::OLDEST || on_vms(plugin, self.config, self.attach) == OnVms::Present {
            return None;
        }
        let problem = format!("TLSType is {plugin}, and oneburst's image has neither that plugin nor a certificate");
        let advice = "Give the pools an image with the plugin, send VMs slurmd's certificates with `copy`, and say so.";
        let line = setting_with_paths("in_image", self.attach.in_image.iter().cloned().chain([plugin.into()]));
        Some(Finding::obstacle("tls", problem).advising(advice).with_setting(line))
    }

    fn switch(&self) -> Option<Finding> {
        let other = self.site.get("SwitchType").filter(|kind| !kind.ends_with("none"))?;
        let finding = Finding::obstacle("switch", format!("SwitchType is {other}, and VMs are on no such network"));
        self.set(finding.advising(RESTART), "SwitchType", "switch/none")
    }

    fn node_count(&self) -> Option<Finding> {
        let needed = own_file::nodes_needed(self.config, self.site);
        if needed > MAX_NODES {
            let problem = format!("with the pools there would be {needed} nodes, and Slurm holds {MAX_NODES}");
            return Some(Finding::obstacle("node-count", problem).advising("Lower a pool's `max`."));
        }
        let most = self.site.get("MaxNodeCount")?.parse::<u64>().ok().filter(|most| *most < needed)?;
        let problem =
            format!("MaxNodeCount is {most}, and the site's nodes, the VMs and their placeholders are {needed}");
        self.set(Finding::obstacle("node-count", problem), "MaxNodeCount", needed.next_multiple_of(1024))
    }

    fn gres_types(&self) -> Option<Finding> {
        let (pool, _) = self
            .config
            .pools
            .iter()
            .find(|(_, pool)| pool.clouds.iter().any(|cloud| pool.vms_in(cloud).gpus > Some(0)))?;
        if self.site.get("GresTypes").is_none() {
            let problem =
                format!("{OWN_FILE} sets GresTypes=gpu, and a host without that file rejects --gres=gpu itself");
            return Some(Finding::new(Level::Note, "gres-types", problem));
        }
        let finding = Finding::obstacle("gres-types", format!("pool {pool} has GPUs, and GresTypes lacks gpu"));
        self.add_option(finding, "GresTypes", "gpu").filter(|_| !self.site.has_option("GresTypes", "gpu"))
    }

    fn backup(&self) -> Option<Finding> {
        let (backup, _) = self.site.controllers().into_iter().nth(1).filter(|_| !self.attach.backup_has_the_file)?;
        let problem = format!(
            "{backup} is a backup controller, which would end the VMs' jobs if it took over without {OWN_FILE}"
        );
        let advice = "Keep slurm.conf's folder on storage that both share, or have `after_write` copy the file there. \
                      Then say that it is done.";
        Some(
            Finding::obstacle("backup-controller", problem).advising(advice).with_setting("backup_has_the_file = true"),
        )
    }

    fn topology(&self) -> Option<Finding> {
        let plugin = self.site.get("TopologyPlugin").unwrap_or_default();
        let finding = Finding::obstacle(
            "topology",
            format!("under {plugin}, VMs are in no switch or block, and would run nothing"),
        );
        match plugin.rsplit('/').next()? {
            "" | "default" | "none" | "flat" => {
                let problem = "under a topology of topology.yaml, VMs may run nothing";
                let advice = "Give each pool's partition a flat one, with `Topology` in [partitions.NAME].";
                let has_yaml = self.site.path.with_file_name("topology.yaml").exists();
                has_yaml.then(|| Finding::new(Level::Warning, "topology", problem).advising(advice))
            }
            "tree" if self.site.has_option("TopologyParam", "TopoOptional") => None,
            "tree" => {
                let advice = "With this option, only jobs that give --switches are placed by the topology.";
                self.add_option(finding.advising(advice), "TopologyParam", "TopoOptional")
            }
            _ => self.set(finding, "TopologyPlugin", "topology/default"),
        }
    }

    fn power_saving(&self) -> Option<Finding> {
        let problem = format!(
            "the site's power saving would suspend VMs too, so {OWN_FILE} gives their partitions SuspendTime=INFINITE"
        );
        own_file::has_power_saving(self.site).then(|| Finding::new(Level::Note, "power-saving", problem))
    }

    fn slurm_user(&self) -> Option<Finding> {
        let (name, uid) = self.live.user("SlurmUser")?;
        let is_as_in_the_image = uid == 0 || (name == "slurm" && uid == IMAGE_SLURM_UID);
        let problem = format!(
            "SlurmUser is {name}, with uid {uid}. The image has no such user, so its slurmd would refuse slurmctld"
        );
        let advice = "With this line each VM gives that user that uid. An account of the image's that has the uid \
                      already can then act as SlurmUser.";
        let finding =
            Finding::obstacle("slurm-user", problem).advising(advice).with_setting(format!("slurm_uid = {uid}"));
        self.attach.slurm_uid.map_or(!is_as_in_the_image, |given| given != uid).then_some(finding)
    }

    fn slurmd_user(&self) -> Option<Finding> {
        let (name, _) = self.live.user("SlurmdUser").filter(|(_, uid)| *uid != 0)?;
        let finding = Finding::obstacle("slurm-user", format!("SlurmdUser is {name}, and a VM runs slurmd as root"));
        self.set(finding.advising(RESTART), "SlurmdUser", "root")
    }

    fn ports(&self) -> Option<Finding> {
        let range = |key: &&str| {
            let (first, last) = self.live.get(key).map(|ports| ports.split_once('-').unwrap_or((ports, ports)))?;
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
        };
        let keys = ["SlurmctldPort", "SlurmdPort", "AccountingStoragePort", "SrunPortRange"];
        let user_of = |port: u16| keys.iter().find(|key| range(key).is_some_and(|ports| ports.contains(&port)));
        let key = user_of(self.attach.port)?;
        let free = (self.attach.port..u16::MAX).find(|port| user_of(*port).is_none())?;
        let problem = format!("oneburst needs the port {}, and {key} has it", self.attach.port);
        Some(Finding::obstacle("port", problem).with_setting(format!("port = {free}")))
    }

    fn include(&self) -> Option<Finding> {
        let odd = self.site.own_includes().enumerate().find(|(nth, line)| *nth > 0 || line.name() != OWN_FILE);
        let finding =
            Finding::obstacle("include", format!("{OWN_FILE} must be included just once, and by its bare name"));
        Some(finding.with_line(&odd?.1.file, INCLUDE_LINE))
    }

    fn cloud_dns(&self) -> Option<Finding> {
        let problem = "with cloud_dns, Slurm's commands look a VM's name up themselves";
        let advice = "Have the names kept in a file that the site's DNS serves.";
        let finding = Finding::new(Level::Warning, "names", problem).advising(advice);
        let is_due = self.site.has_option("SlurmctldParameters", "cloud_dns") && self.attach.hosts_file.is_none();
        is_due.then(|| finding.with_setting("hosts_file = \"/etc/hosts\""))
    }

    fn homes(&self) -> Option<Finding> {
        let is_said = self.config.inputs.contains_key("ONEAPP_SLURM_NFS_HOME") || !self.config.mounts.is_empty();
        let problem = "VMs will mount none of the site's file systems, unless their image does";
        let advice = "List those that jobs need in [[mounts]].";
        (!is_said).then(|| Finding::new(Level::Warning, "mounts", problem).advising(advice))
    }

    /// The site's partitions that would take placeholders.
    fn site_partitions(&self) -> Vec<Finding> {
        let sets = self.site.records("NodeSet");
        let nodes = self.site.records("NodeName");
        let holds_placeholders = |name: &str, (pool, settings): (&PoolName, &oneburst_cluster::Pool)| {
            let mut features = node_features(pool, &settings.features)
                .into_iter()
                .chain(settings.clouds.iter().map(ToString::to_string));
            let feature = sets.iter().find(|set| set.name() == name).and_then(|set| set.get("Feature"));
            name == pool.as_str() || features.any(|known| Some(known.as_str()) == feature)
        };
        let judge = |line: &Line| {
            let name = line.name();
            let members = line.get("Nodes")?.split(',').collect::<Vec<_>>();
            let with_nodes = |nodes: String| line.to_conf_line().with("Nodes", nodes);
            if members.iter().any(|member| member.eq_ignore_ascii_case("ALL")) {
                let problem =
                    format!("partition {name} has Nodes=ALL, and so would take the VMs and their placeholders");
                let advice = "List the site's nodes. To burst from that partition, add a pool's NodeSet to the list.";
                let own = nodes.iter().map(Line::name).collect::<Vec<_>>().join(",");
                return Some(
                    Finding::obstacle(ALL_NODES, problem).advising(advice).with_line(&line.file, with_nodes(own)),
                );
            }
            let found = |member: &&str| self.config.pools.iter().find(|pool| holds_placeholders(member, *pool));
            let (member, (pool, _)) = members.iter().find_map(|member| Some((*member, found(member)?)))?;
            let problem = format!(
                "partition {name} has the placeholders of pool {pool}, so a job there that waits for VMs delays those \
                 behind it until backfill runs"
            );
            let advice = format!(
                "The NodeSet {} has only the VMs. With it, Slurm may reject a job that the site's nodes could never run.",
                pool.vm_set()
            );
            let finding = Finding::new(Level::Warning, "placeholders", problem).advising(advice);
            let others = members.iter().map(|other| if *other == member { pool.vm_set() } else { (*other).to_owned() });
            let line =
                (member == pool.as_str()).then(|| (&line.file, with_nodes(others.collect::<Vec<_>>().join(","))));
            Some(line.into_iter().fold(finding, |finding, (file, line)| finding.with_line(file, line)))
        };
        self.site.lines.iter().filter(|line| line.is("PartitionName")).filter_map(judge).collect()
    }

    fn clashes(&self) -> Vec<Finding> {
        let nodes = self.site.node_names();
        let own = self.own_file.partitions();
        let named = |kind| self.site.records(kind).iter().map(|line| line.name().to_owned()).collect::<BTreeSet<_>>();
        let mut partitions = named("PartitionName");
        let sets = named("NodeSet");
        let live = self.partitions.iter().filter_map(|partition| partition.get("PartitionName"));
        partitions.extend(live.filter(|name| !own.iter().any(|own| own == name)).map(str::to_owned));
        let lines = self.site.records("NodeName");
        let features = lines.iter().filter_map(|line| line.get("Features").or(line.get("Feature")));
        let features: BTreeSet<_> = features.flat_map(|list| list.split(',')).collect();
        let user_of = |pool: &PoolName| {
            let node = nodes.iter().find(|node| *node == pool.as_str() || pool.names_node(node));
            let kinds = [
                ("a partition", partitions.contains(pool.as_str())),
                ("a NodeSet", sets.contains(pool.as_str())),
                ("a feature", features.contains(pool.as_str())),
            ];
            let kind = kinds.into_iter().find(|(_, is_taken)| *is_taken).map(|(kind, _)| format!("{kind} {pool}"));
            kind.or_else(|| Some(format!("the node {}", node?)))
        };
        let of_a_pool = |pool: &PoolName| {
            let problem = format!(
                "pool {pool} names a partition, a NodeSet, a feature and nodes, and the site has {}",
                user_of(pool)?
            );
            let others =
                (1..).filter_map(|count| format!("{pool:.30}_vm{}", "s".repeat(count - 1)).parse().ok()).take(5);
            let free = others.into_iter().find(|name| user_of(name).is_none() && !self.config.pools.contains_key(name));
            let finding = Finding::obstacle("name", problem).advising("Rename the pool.");
            Some(free.into_iter().fold(finding, |finding, name| finding.with_setting(format!("[pools.{name}]"))))
        };
        let of_a_partition = |name: &String| {
            let is_taken = partitions.contains(name) && self.config.pool(name).is_none();
            let problem = format!("the site has a partition {name}, and [partitions.{name}] would make another");
            is_taken.then(|| Finding::obstacle("name", problem).advising("Rename that table, or take it out."))
        };
        self.config
            .pools
            .keys()
            .filter_map(of_a_pool)
            .chain(self.config.partitions.keys().filter_map(of_a_partition))
            .collect()
    }

    fn lacking<'p>(&self, paths: impl Iterator<Item = &'p str>) -> Vec<&'p str> {
        paths.filter(|path| !path.is_empty() && on_vms(path, self.config, self.attach) == OnVms::Lacking).collect()
    }

    fn programs(&self) -> Vec<Finding> {
        let of_keys = |keys: &[&str]| {
            let is_meant = |(key, value, _): &(&str, &str, &Path)| {
                keys.iter().any(|known| known.eq_ignore_ascii_case(key)) && !is_served(key, value)
            };
            self.lacking(self.site.settings().filter(is_meant).map(|(_, value, _)| value))
        };
        let containers = container_lines(self.config, self.site).unwrap_or_default();
        let for_containers =
            containers.iter().flat_map(|line| CONTAINER_PROGRAM_KEYS.map(|key| line.get(key))).flatten();
        let for_jobs = [of_keys(&JOB_PROGRAM_KEYS), self.lacking(for_containers)].concat();
        let for_upkeep = of_keys(&UPKEEP_PROGRAM_KEYS);
        let mut findings = Vec::new();
        if !for_jobs.is_empty() {
            let problem = format!("VMs would lack {}, and so fail their jobs or be drained", for_jobs.join(", "));
            let advice = "This line sends prologs and epilogs to each VM. `in_image` says that the image has one, and \
                          `leave_out` has VMs do without.";
            let without_wildcards = |path: &&str| {
                Path::new(path)
                    .ancestors()
                    .find(|path| !path.to_string_lossy().contains(['*', '?', '[']))
                    .map(Path::to_owned)
            };
            let paths = self.attach.copy.iter().cloned().chain(for_jobs.iter().filter_map(without_wildcards));
            findings.push(
                Finding::obstacle("prolog", problem).advising(advice).with_setting(setting_with_paths("copy", paths)),
            );
        }
        let note = |path| format!("VMs do without {path}, unless `copy` or `in_image` names it");
        findings.extend(for_upkeep.into_iter().map(|path| Finding::new(Level::Note, "prolog", note(path))));
        findings
    }

    fn spank_plugins(&self) -> Vec<Finding> {
        let stack = match PlugStack::read(self.site) {
            Ok(stack) => stack,
            Err(error) => return vec![Finding::obstacle("spank", format!("{error:#}"))],
        };
        let lacking =
            self.lacking(stack.plugins.iter().filter(|plugin| plugin.is_required).map(|plugin| plugin.path.as_str()));
        let problem =
            format!("VMs would lack the required SPANK plugin {}, and their slurmd would end", lacking.join(", "));
        let advice = "This line has VMs do without. If the image has the plugin, name it in `in_image` instead.";
        let paths = self.attach.leave_out.iter().cloned().chain(lacking.iter().map(PathBuf::from));
        let finding =
            Finding::obstacle("spank", problem).advising(advice).with_setting(setting_with_paths("leave_out", paths));
        Vec::from_iter((!lacking.is_empty()).then_some(finding))
    }
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::super::site_conf::tests::read;
    use super::*;

    /// The line that cures each obstacle with that topic, at a site of that release.
    fn cures(topic: &str, release: &str, files: &[(&str, &str)], attach_keys: &str) -> Vec<String> {
        let (_dir, site) = read(files);
        let config = ClusterFile::parse(&format!("[clouds.a]\n[attach]\n{attach_keys}")).unwrap().config;
        let survey = Survey {
            config: &config,
            attach: config.attach.as_ref().unwrap(),
            site: &site.unwrap(),
            live: &LiveConfig::of_config(&format!("SLURM_VERSION = {release}")),
            partitions: &[],
            own_file: &OwnFile::default(),
        };
        let findings = survey.findings().into_iter().filter(|finding| finding.is_obstacle() && finding.topic == topic);
        findings.map(|finding| finding.line.unwrap()).collect()
    }

    #[test]
    fn authentication_is_by_munge_or_by_slurm_and_not_by_both() {
        let cure = |text| cures("authentication", "24.11.5", &[("slurm.conf", text)], "").concat();
        assert_eq!([cure("KillWait=1"), cure("AuthType=auth/slurm\nCredType=cred/slurm")], ["", ""]);
        assert_eq!(
            [cure("AuthType=auth/slurm"), cure("AuthType=auth/slurm CredType=cred/munge")],
            ["CredType=cred/slurm"; 2]
        );
        assert_eq!(
            [cure("CredType=cred/slurm"), cure("AuthType=auth/none")],
            ["CredType=cred/munge", "AuthType=auth/munge"]
        );
    }

    #[test]
    fn tls_between_slurms_daemons_needs_an_image_that_has_it() {
        let files = [("slurm.conf", "TLSType=tls/s2n")];
        let cure = cures("tls", "25.05.3", &files, "").concat();
        assert_eq!(cure, "in_image = [\"tls/s2n\"]");
        assert!(cures("tls", "25.05.3", &files, &cure).is_empty() && cures("tls", "24.11.5", &files, "").is_empty());
    }

    #[test]
    fn a_script_of_the_sites_job_containers_must_reach_the_vms() {
        let files = [
            ("slurm.conf", "JobContainerType=job_container/tmpfs"),
            ("job_container.conf", "BasePath=/a InitScript=/b"),
        ];
        assert_eq!(cures("prolog", "24.11.5", &files, ""), ["copy = [\"/b\"]"]);
    }
}
