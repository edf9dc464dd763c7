//! Packs the scripts that make the package and the image, for `oneburst image build` to run in a VM.

use std::env;
use std::fs::File;
use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let mut archive = tar::Builder::new(File::create(out.join("appliance.tar"))?);
    archive.mode(tar::HeaderMode::Deterministic);
    for folder in ["appliance/image", "appliance/package"] {
        println!("cargo::rerun-if-changed=../../{folder}");
        archive.append_dir_all(folder, format!("../../{folder}"))?;
    }
    archive.finish()
}
