//! Rules of the code's layout that the compiler does not hold.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

fn files(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

/// Every Rust file under `dir`, with its text.
fn sources(dir: &Path) -> Vec<(PathBuf, String)> {
    files(dir, "rs").into_iter().map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn dependencies(package: &str) -> BTreeSet<String> {
    let options = ["tree", "--locked", "--offline", "--edges=normal", "--prefix=none", "--package", package];
    let output = Command::new(env!("CARGO")).args(options).current_dir(root()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn the_planner_has_no_runtime_no_io_no_clock_and_no_word_of_oneflow() {
    let used = dependencies("oneburst-planner");
    assert!(used.contains("oneburst-slurm"));
    for package in ["tokio", "reqwest", "oneburst-program", "oneburst-onegate", "oneburst-onegate-types"] {
        assert!(!used.contains(package), "the planner depends on {package}");
    }
    for (path, text) in sources(&root().join("crates/planner/src")) {
        for word in ["std::fs", "std::net", "SystemTime", "Instant", "OneFlow", "ServiceState", "WARNING", "SCALING"] {
            assert!(!text.contains(word), "{} has {word}", path.display());
        }
    }
}

type Module = Vec<String>;

/// The paths of a `use` item, as in `a::{b, c::d}`.
fn flatten(tree: &str) -> Vec<Module> {
    let Some((prefix, rest)) = tree.split_once('{') else {
        let path = tree.split(" as ").next().unwrap().split("::").map(|name| name.trim().to_owned());
        return vec![path.filter(|name| !name.is_empty() && name != "self").collect()];
    };
    let mut depth = 0;
    let is_separator = |c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        c == ',' && depth == 0
    };
    let items = rest.rsplit_once('}').unwrap().0.split(is_separator).filter(|item| !item.trim().is_empty());
    items.flat_map(|item| flatten(&format!("{prefix}{item}"))).collect()
}

/// What each module of a crate imports from the same crate, its tests apart, as paths from the crate's root.
fn imports(src: &Path) -> BTreeMap<Module, Vec<Module>> {
    let imports_of = |(path, text): (PathBuf, String)| {
        let relative = path.strip_prefix(src).unwrap().with_extension("");
        let names = relative.iter().map(|name| name.to_str().unwrap().to_owned());
        let module: Module = names.filter(|name| !["mod", "lib", "main"].contains(&name.as_str())).collect();
        let code = text
            .split("#[cfg(test)]")
            .next()
            .unwrap()
            .replace("\npub use ", "\nuse ")
            .replace("\npub(crate) use ", "\nuse ");
        let trees = code.split("\nuse ").skip(1).map(|item| item.split(';').next().unwrap());
        let resolve = |path: Module| {
            let ups = path.iter().take_while(|name| *name == "super").count();
            if path[0] == "crate" { path[1..].to_vec() } else { [&module[..module.len() - ups], &path[ups..]].concat() }
        };
        (module.clone(), trees.flat_map(flatten).map(resolve).collect())
    };
    sources(src).into_iter().map(imports_of).collect()
}

/// The module that defines what `path` names, through any re-exports. `None` for an item of another crate.
fn defining_module(path: &[String], importer: &Module, all: &BTreeMap<Module, Vec<Module>>) -> Option<Module> {
    let length = (0..=path.len()).rfind(|length| all.contains_key(&path[..*length]))?;
    let module = path[..length].to_vec();
    let Some(item) = path.get(length) else { return Some(module) };
    if module == *importer {
        return None;
    }
    match all[&module].iter().find(|import| import.last() == Some(item)) {
        Some(import) => defining_module(import, &module, all),
        None => Some(module),
    }
}

/// The modules that import one another in a circle, among those with one parent. Each counts with all below it.
fn circles(src: &Path) -> BTreeSet<String> {
    let all = imports(src);
    let mut edges = BTreeSet::new();
    for (importer, paths) in &all {
        for target in paths.iter().filter_map(|path| defining_module(path, importer, &all)) {
            let shared = importer.iter().zip(&target).take_while(|(ours, theirs)| ours == theirs).count();
            if let (Some(from), Some(to)) = (importer.get(..=shared), target.get(..=shared)) {
                edges.insert((from.join("::"), to.join("::")));
            }
        }
    }
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| before.iter().any(|it| it.0 == *to) && before.iter().any(|it| it.1 == *from));
        if edges == before {
            return edges.into_iter().map(|(from, to)| format!("{from} -> {to}")).collect();
        }
    }
}

#[test]
fn no_modules_of_a_crate_import_each_other_in_a_circle() {
    let manifest = std::fs::read_to_string(root().join("Cargo.toml")).unwrap();
    let members =
        manifest.split_once("members = [").unwrap().1.split_once(']').unwrap().0.split('"').skip(1).step_by(2);
    let folders: Vec<_> = members.map(|member| root().join(member).join("src")).filter(|src| src.exists()).collect();
    assert!(folders.len() > 10);
    let found: BTreeMap<_, _> =
        folders.iter().map(|src| (src, circles(src))).filter(|(_, it)| !it.is_empty()).collect();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_circle_is_found_through_a_re_export() {
    let src = tempfile::tempdir().unwrap();
    let files = [("lib", "\npub use a::A;"), ("a", "\nuse crate::{b::B, c};"), ("b", "\nuse crate::A;"), ("c", "")];
    files.iter().for_each(|(name, text)| std::fs::write(src.path().join(format!("{name}.rs")), text).unwrap());
    assert_eq!(Vec::from_iter(circles(src.path())), ["a -> b", "b -> a"]);
}

/// The anchor that a heading gets.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase();
    words.chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c)).collect::<String>().replace(' ', "-")
}

#[test]
fn every_link_and_every_source_file_that_the_manual_names_exists() {
    let mut pages = files(&root().join("docs"), "md");
    pages.extend(["README.md", "CHANGELOG.md"].map(|name| root().join(name)));
    assert!(pages.len() > 20);
    for page in pages {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_section = || {
                let text = std::fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(target.exists() && (section.is_empty() || has_section()), "{} links to {link}", page.display());
        }
        for path in text.split('`').filter(|code| code.contains("/src/") && !code.contains(' ')) {
            assert!(root().join(path).exists(), "{} names {path}", page.display());
        }
    }
}

/// Red Hat's release 8 has systemd 239. Each of these has been looked up in that release's table of settings.
const KNOWN_TO_SYSTEMD_239: &str = "After Before CapabilityBoundingSet ConditionPathExists Conflicts DefaultDependencies \
    Description Documentation ExecStart ExecStop JobRunningTimeoutSec LimitCORE LockPersonality NoNewPrivileges PrivateTmp \
    ProtectControlGroups ProtectKernelModules ProtectKernelTunables ProtectSystem ReadWritePaths RefuseManualStop \
    RemainAfterExit Restart RestartSec RestrictAddressFamilies RestrictRealtime StandardError StartLimitIntervalSec \
    SyslogIdentifier SystemCallArchitectures TimeoutStartSec TimeoutStopSec WantedBy Wants WatchdogSec \
    CPUWeight KillMode=process Type=notify Type=oneshot Type=simple";

#[test]
fn the_units_use_nothing_that_came_after_systemd_239() {
    let units = ["service", "conf"].map(|extension| files(&root().join("appliance/package"), extension)).concat();
    assert!(units.iter().any(|path| path.ends_with("oneburst-attached.service")));
    for path in units {
        for line in std::fs::read_to_string(&path).unwrap().lines().filter(|line| line.starts_with(char::is_alphabetic))
        {
            let is_known = KNOWN_TO_SYSTEMD_239.split(' ').any(|it| it == line || line.starts_with(&format!("{it}=")));
            assert!(is_known, "{} has {line}", path.display());
        }
    }
}
