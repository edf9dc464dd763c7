//! Compiles the two small libraries and the one program that the lab embeds and installs in its VMs.

use std::env;
use std::path::PathBuf;

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for (name, kind, file) in
        [("nvml", "-shared", "nvml.so"), ("memory", "-shared", "memory.so"), ("drbd", "-pie", "drbd")]
    {
        let source = format!("guest/{name}.c");
        println!("cargo::rerun-if-changed={source}");
        let mut compiler = cc::Build::new().opt_level(2).debug(false).pic(true).get_compiler().to_command();
        let status = compiler.args([kind, "-s", &source, "-o"]).arg(out.join(file)).status();
        assert!(status.is_ok_and(|status| status.success()), "cannot compile {source}: install a C compiler");
    }
}
