//! Makes the VMs' configuration from the site's. It has no line about nodes or partitions, so a VM needs no DNS.

use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use oneburst_appliance::LOCAL_GRES_FILE;
use oneburst_cluster::{Attach, Config};
use oneburst_model::job_hooks::PRIVATE_TMP_PLUGIN;
use oneburst_model::record::SlurmdPaths;
use oneburst_model::site_slurm::{CONF_DIR, SiteFile};
use oneburst_slurm::ConfLine;

use super::own_file;
use super::programs::{
    CONTAINER_CONF, CONTAINER_PROGRAM_KEYS, JOB_PROGRAM_KEYS, OnVms, PlugStack, UPKEEP_PROGRAM_KEYS, container_lines,
    container_plugin, is_served, on_vms,
};
use super::site_conf::{SiteConf, read_plain};
use crate::config::is_one_of;

/// Every VM is sent them all, within the cluster record.
const MAX_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 256;
const NAMESPACE_FILE: &str = "namespace.yaml";
const COPIED_AS_THEY_ARE: [&str; 5] = ["cli_filter.lua", "mpi.conf", NAMESPACE_FILE, "oci.conf", "scrun.lua"];
/// How the keys begin that only slurmctld uses, that may hold its passwords, that describe the site's own hardware, or
/// that are given anew.
const NOT_FOR_VMS: [&str; 17] = [
    "AccountingStoragePass",
    "AccountingStorageUser",
    "AcctGather",
    "AuthAlt",
    "BackupAddr",
    "BackupController",
    "ControlAddr",
    "ControlMachine",
    "JobComp",
    "NodeFeaturesPlugins",
    "PlugStackConfig",
    "RebootProgram",
    "RoutePlugin",
    "SlurmctldAddr",
    "SlurmctldHost",
    "SlurmUser",
    "Topology",
];

#[derive(Default)]
pub struct VmConf {
    pub settings: Vec<String>,
    pub files: Vec<SiteFile>,
    pub paths: SlurmdPaths,
    /// The site's files and folders that these were made from, beside slurm.conf and its includes.
    pub sources: Vec<PathBuf>,
    bytes: u64,
}

impl VmConf {
    /// `address` is the primary slurmctld's, as the VMs reach it.
    pub fn new(
        config: &Config,
        attach: &Attach,
        site: &SiteConf,
        address: Ipv4Addr,
        slurm_user: &str,
    ) -> anyhow::Result<Self> {
        let mut conf = Self { paths: SlurmdPaths::from_settings(|key| site.get(key)), ..Self::default() };
        for (rank, (name, own_address)) in site.controllers().into_iter().enumerate() {
            let address = if rank == 0 { address.to_string() } else { own_address };
            conf.set("SlurmctldHost", &format!("{name}({address})"));
        }
        conf.set("SlurmUser", slurm_user);
        conf.set("RebootProgram", "/usr/sbin/reboot");
        conf.settings.extend(own_file::settings(config, site).iter().map(ConfLine::to_string));
        for (key, value, _) in site.settings() {
            let is = |keys: &[&str]| keys.iter().any(|known| known.eq_ignore_ascii_case(key));
            if NOT_FOR_VMS.iter().any(|start| key.to_lowercase().starts_with(&start.to_lowercase())) {
                continue;
            } else if is_served(key, value) && on_vms(value, config, attach) != OnVms::LeftOut {
                let path = Path::new(CONF_DIR).join(value);
                conf.copy(&site.path.with_file_name(value), &path, 0o500)?;
                conf.set(key, &path.to_string_lossy());
            } else if is(&JOB_PROGRAM_KEYS) || is(&UPKEEP_PROGRAM_KEYS) {
                (on_vms(value, config, attach) == OnVms::Present).then(|| conf.set(key, value));
            } else if is(&["AuthInfo"]) {
                // A VM's munged has its usual socket, and under auth/slurm its commands have only slurmd to ask.
                let is_kept = |option: &&str| {
                    !(option.starts_with("socket=") || option.starts_with('/') || *option == "disable_sack")
                };
                let kept: Vec<_> = value.split(',').filter(is_kept).collect();
                (!kept.is_empty()).then(|| conf.set(key, &kept.join(",")));
            } else if is(&["JobContainerType", "NamespaceType"]) && value.ends_with("tmpfs") {
                // Every release takes these names, and an older image takes no others.
                conf.set("JobContainerType", PRIVATE_TMP_PLUGIN);
            } else if is(&["SlurmdSpoolDir"]) {
                // A dynamic node's slurmd makes this folder before it knows its node's name, which is also its host's.
                conf.set(key, &value.replace("%n", "%h"));
            } else {
                conf.set(key, value);
            }
        }
        conf.add_companions(config, attach, site)?;
        for path in &attach.copy {
            let is_read_only = path.starts_with("/usr") && !path.starts_with("/usr/local");
            ensure!(!is_read_only, "{} is in the part of /usr that a VM's agent cannot write to", path.display());
            conf.copy(path, path, 0)?;
        }
        Ok(conf)
    }

    fn set(&mut self, key: &str, value: &str) {
        self.settings.push(ConfLine::new(key, value).to_string());
    }

    fn add_companions(&mut self, config: &Config, attach: &Attach, site: &SiteConf) -> anyhow::Result<()> {
        self.write("gres.conf", format!("Include {LOCAL_GRES_FILE}\n"));
        let cgroup = site.path.with_file_name("cgroup.conf");
        if cgroup.exists() {
            // The image's kernel decides which version of cgroups it has, and where.
            let is_kept = |(key, value, _): &(&str, &str, &Path)| match key.to_lowercase().as_str() {
                "cgroupplugin" => value.eq_ignore_ascii_case("disabled"),
                key => key != "cgroupmountpoint",
            };
            let conf = SiteConf::read(&cgroup)?;
            let lines =
                conf.settings().filter(is_kept).map(|(key, value, _)| format!("{}\n", ConfLine::new(key, value)));
            self.write("cgroup.conf", lines.collect());
        }
        let stack = PlugStack::read(site)?;
        let plugins = stack.plugins.iter().filter(|plugin| on_vms(&plugin.path, config, attach) != OnVms::LeftOut);
        self.write("plugstack.conf", plugins.map(|plugin| format!("{}\n", plugin.line)).collect());
        self.sources.extend(stack.files);
        for name in COPIED_AS_THEY_ARE.into_iter().filter(|name| site.path.with_file_name(name).exists()) {
            self.copy(&site.path.with_file_name(name), &Path::new(CONF_DIR).join(name), 0)?;
        }
        self.add_private_folders(config, attach, site)
    }

    /// The site's own nodes may have a disk at the path where its plugin keeps each job's folders. A VM makes a folder.
    fn add_private_folders(&mut self, config: &Config, attach: &Attach, site: &SiteConf) -> anyhow::Result<()> {
        let is_left_out = |key: &str, path: &str| {
            is_one_of(key, &CONTAINER_PROGRAM_KEYS) && on_vms(path, config, attach) == OnVms::LeftOut
        };
        let mut text = String::new();
        for mut line in container_lines(config, site)? {
            self.paths.base_paths.extend(line.get("BasePath").map(str::to_owned));
            line.pairs.retain(|(key, value)| !is_left_out(key, value));
            text += &format!("{}\n", line.to_conf_line());
        }
        match container_plugin(site) {
            Some("tmpfs") => self.write(CONTAINER_CONF, text),
            Some("linux") => {
                let yaml = self.files.iter().filter(|file| file.path.ends_with(NAMESPACE_FILE));
                self.paths
                    .base_paths
                    .extend(yaml.flat_map(|file| base_paths_in_yaml(&String::from_utf8_lossy(&file.content))));
            }
            _ => {}
        }
        Ok(())
    }

    fn write(&mut self, name: &str, text: String) {
        self.files.push(SiteFile { path: Path::new(CONF_DIR).join(name), mode: 0o644, content: text.into() });
    }

    /// Adds a file, or all that a folder holds. The copies have at least the permissions of `least_mode`.
    fn copy(&mut self, from: &Path, to: &Path, least_mode: u32) -> anyhow::Result<()> {
        ensure!(self.sources.len() < MAX_FILES, "with {}, the VMs would get over {MAX_FILES} files", from.display());
        self.sources.push(from.to_owned());
        let about = from.metadata().with_context(|| format!("cannot read {}", from.display()))?;
        if about.is_dir() {
            let mut names =
                std::fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<anyhow::Result<Vec<_>>>()?;
            names.sort();
            return names.iter().try_for_each(|name| self.copy(&from.join(name), &to.join(name), least_mode));
        }
        self.bytes += about.len();
        ensure!(self.bytes <= MAX_BYTES, "with {}, the VMs' files would be over 1 MiB", from.display());
        let is_given_already =
            self.files.iter().any(|file| file.path == to) || to == Path::new(oneburst_model::site_slurm::SLURM_CONF);
        if !is_given_already {
            let content = read_plain(from, MAX_BYTES)?;
            // A VM makes the folders public, so a file that one of them hides here is closed there.
            let is_closed = |folder: &Path| folder.metadata().is_ok_and(|about| about.mode() & 0o001 == 0);
            let widest = if from.ancestors().skip(1).any(is_closed) { 0o700 } else { 0o755 };
            self.files.push(SiteFile { path: to.to_owned(), mode: (about.mode() | least_mode) & widest, content });
        }
        Ok(())
    }
}

/// Each value of the key `base_path`, in block style or in flow style.
fn base_paths_in_yaml(yaml: &str) -> Vec<String> {
    let items = yaml.lines().filter_map(|line| line.split('#').next()).flat_map(|line| line.split([',', '{', '}']));
    let bare = |text: &str| text.trim_start_matches([' ', '-']).trim().trim_matches(['"', '\'']).to_owned();
    items
        .filter_map(|item| item.split_once(':'))
        .filter(|(key, _)| bare(key) == "base_path")
        .map(|(_, path)| bare(path))
        .collect()
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::super::site_conf::tests::read;
    use super::*;

    #[test]
    fn a_file_that_its_folder_hides_on_the_head_node_is_roots_alone_on_vms() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("password");
        std::fs::write(&file, "hush").unwrap();
        for (path, mode) in [(dir.path(), 0o700), (&file, 0o644)] {
            std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap();
        }
        let mut conf = VmConf::default();
        conf.copy(dir.path(), Path::new("/opt/site"), 0).unwrap();
        assert_eq!(conf.files[0].mode, 0o600);
    }

    #[test]
    fn vms_get_the_sites_settings_less_its_nodes_secrets_and_hardware() {
        let main = "SlurmctldHost=head\nSlurmctldPort=7000 KillWait=9\nJobCompPass=hush\nAuthInfo=socket=/s,ttl=60\n\
                    TopologyPlugin=topology/tree\nMaxNodeCount=99\nProlog=before\nEpilog=/opt/after\n\
                    HealthCheckProgram=/opt/nhc\nNodeName=n1\nPartitionName=p";
        let stack = "required /opt/a.so x=1 # why\noptional b.so";
        let cgroup = "CgroupPlugin=cgroup/v1\nConstrainCores=yes";
        let (_dir, site) =
            read(&[("slurm.conf", main), ("before", "#!/bin/sh"), ("plugstack.conf", stack), ("cgroup.conf", cgroup)]);
        let config = ClusterFile::parse("[clouds.a]\n[attach]\nleave_out = '/opt/after, b.so'").unwrap().config;
        let conf =
            VmConf::new(&config, config.attach.as_ref().unwrap(), &site.unwrap(), [10, 0, 0, 1].into(), "s").unwrap();
        let expected = "SlurmctldHost=head(10.0.0.1) SlurmUser=s RebootProgram=/usr/sbin/reboot SlurmctldPort=7000 \
                        KillWait=9 AuthInfo=ttl=60 MaxNodeCount=99 Prolog=/etc/slurm/before";
        assert_eq!(conf.settings.join(" "), expected);
        let text =
            |name| String::from_utf8_lossy(&conf.files.iter().find(|file| file.path.ends_with(name)).unwrap().content);
        assert_eq!([text("cgroup.conf"), text("plugstack.conf")], ["ConstrainCores=yes\n", "required /opt/a.so x=1\n"]);
        assert_eq!(conf.files[0].mode & 0o100, 0o100);
    }

    fn of_site(files: &[(&str, &str)]) -> VmConf {
        let (_dir, site) = read(files);
        let config = ClusterFile::parse("[clouds.a]\n[pools.cloud]\n[attach]\nleave_out = '/opt/init'").unwrap().config;
        VmConf::new(&config, config.attach.as_ref().unwrap(), &site.unwrap(), [10, 0, 0, 1].into(), "s").unwrap()
    }

    #[test]
    fn vms_make_the_base_path_of_the_sites_private_folders_under_either_plugin() {
        let own = "Shared=true\nInclude more.conf\nNodeName=n[1-4] BasePath=/nvme\nNodeName=cloud-[1-9] BasePath=/vm";
        let more = "BasePath=/local/%n InitScript=/opt/init";
        let conf =
            of_site(&[("slurm.conf", "NamespaceType=namespace/tmpfs"), (CONTAINER_CONF, own), ("more.conf", more)]);
        assert_eq!(conf.settings.last().unwrap(), "JobContainerType=job_container/tmpfs");
        assert_eq!(conf.paths.on("cloud-2").base_paths, ["/local/cloud-2", "/vm"]);
        let text = String::from_utf8_lossy(&conf.files.last().unwrap().content);
        assert_eq!(text, "Shared=true\nBasePath=/local/%n\nNodeName=cloud-[1-9] BasePath=/vm\n");

        let yaml = "defaults:\n  auto_base_path: false\n  base_path: \"/a\" # why\n  dir_confs:\n  - {path: /tmp, base_path: /b}";
        let conf = of_site(&[("slurm.conf", "NamespaceType=namespace/linux"), (NAMESPACE_FILE, yaml)]);
        assert_eq!(conf.paths.base_paths, ["/a", "/b"]);
    }

    #[test]
    fn under_auth_slurm_vms_keep_the_sites_options_and_their_slurmd_serves_their_commands() {
        let conf = of_site(&[("slurm.conf", "AuthType=auth/slurm\nAuthInfo=use_client_ids,disable_sack,ttl=60")]);
        assert_eq!(conf.settings.last().unwrap(), "AuthInfo=use_client_ids,ttl=60");
    }
}
