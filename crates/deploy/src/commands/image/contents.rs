//! What goes into an image: this machine's programs, and the software that a cluster file asks for.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use oneburst_cluster::{Config, Pool};

use crate::Error;
use crate::cli::BuildImage;

const SCRIPTS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/appliance.tar"));
const WORKER: &str = "oneburst-worker";
const FOLDER: &str = "/var/tmp/oneburst-image";

pub struct Contents {
    /// Each with its name in the image.
    programs: [(&'static str, PathBuf); 2],
    /// For `appliance/image/build`.
    options: Vec<String>,
    setup: Option<String>,
}

impl Contents {
    pub fn of(config: &Config, given: &BuildImage) -> Result<Self, Error> {
        let own = std::env::current_exe()
            .map_err(|error| Error::BuildFailed(format!("cannot find this program: {error}")))?;
        let worker = own.with_file_name(WORKER);
        if std::env::consts::ARCH != "x86_64" {
            return Err(Error::BuildFailed("it takes this machine's programs, which are not for x86-64".to_owned()));
        } else if !worker.is_file() {
            return Err(Error::BuildFailed(format!("it takes {}, which is not installed", worker.display())));
        }
        let (mut options, setup) = software_of(config);
        options.extend(given.mirror.iter().flat_map(|url| ["--mirror".to_owned(), url.clone()]));
        options.extend(given.snapshot.then(|| "--snapshot".to_owned()));
        Ok(Self { programs: [("oneburst", own), (WORKER, worker)], options, setup })
    }

    /// The shell line that reads the [`Self::archive`], and writes the image to the VM's second disk.
    pub fn command(&self) -> String {
        let options = shlex::try_join(self.options.iter().map(String::as_str)).expect("no option holds a zero byte");
        format!(
            "umask 022 && mkdir -m 700 {FOLDER} && cd {FOLDER} && tar --extract --ignore-zeros --no-same-owner && \
             appliance/image/build-in-vm programs /dev/vdb {options} </dev/null"
        )
    }

    /// Two tar archives, one after the other.
    pub fn archive(&self) -> Result<Vec<u8>, Error> {
        let pack = || {
            let mut archive = tar::Builder::new(SCRIPTS.to_vec());
            for (name, path) in &self.programs {
                archive.append_path_with_name(path, format!("programs/{name}"))?;
            }
            if let Some(script) = &self.setup {
                let mut header = tar::Header::new_gnu();
                header.set_size(script.len() as u64);
                header.set_mode(0o600);
                archive.append_data(&mut header, "setup", script.as_bytes())?;
            }
            archive.into_inner()
        };
        pack().map_err(|error: io::Error| Error::BuildFailed(format!("cannot read this machine's programs: {error}")))
    }
}

/// The options of `appliance/image/build` for the pools that boot the usual image, and the `setup` that they name.
///
/// Every VM gets what the image has, so a script goes in only if all pools of workers have it. Any other runs at boot.
fn software_of(config: &Config) -> (Vec<String>, Option<String>) {
    let boots_it = |pool: &&Pool| pool.image.is_none() && pool.template.is_none();
    let pools = || config.pools.values().filter(boots_it);
    let packages: BTreeSet<_> = pools().flat_map(|pool| &pool.packages).map(ToString::to_string).collect();
    let of_workers = config.worker_pools().map(|(_, pool)| pool).filter(boots_it);
    let mut scripts: BTreeSet<_> =
        of_workers.map(|pool| pool.setup.as_deref().and_then(|name| config.script(name))).collect();
    let setup = scripts.pop_first().flatten().filter(|_| scripts.is_empty());

    let mut options = Vec::new();
    if !packages.is_empty() {
        options.extend(["--packages".to_owned(), Vec::from_iter(packages).join(" ")]);
    }
    options.extend(setup.iter().flat_map(|_| ["--setup", "setup"].map(String::from)));
    let has_gpus = |pool: &Pool| pool.gpus > 0 || pool.in_cloud.values().any(|there| there.gpus > Some(0));
    options.extend(pools().any(has_gpus).then(|| "--nvidia".to_owned()));
    (options, setup)
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;

    fn software(pools: &str) -> (String, Option<String>) {
        let file = ClusterFile::parse(&format!("{pools}\nscripts.s.text = '#!/bin/sh'\n[clouds.home]")).unwrap();
        let (options, setup) = software_of(&file.config);
        (options.join("|"), setup)
    }

    #[test]
    fn the_image_gets_the_pools_packages_and_driver_and_only_a_script_that_all_of_them_run() {
        let both = "pools.a = { packages = 'x y', setup = 's' }\npools.b = { packages = 'x', setup = 's', gpus = 1 }";
        assert_eq!(software(both), ("--packages|x y|--setup|setup|--nvidia".to_owned(), Some("#!/bin/sh".to_owned())));
        assert_eq!(software("pools.a.setup = 's'\npools.b.max = 1"), (String::new(), None));
        assert_eq!(software("pools.a = { image = 'own', gpus = 1, packages = 'x' }\ncontroller.packages = 'y'").0, "");
    }
}
