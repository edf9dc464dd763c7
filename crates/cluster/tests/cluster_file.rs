use std::path::Path;
use std::time::Duration;

use oneburst_cluster::{ClusterFile, Config, Size};
use oneburst_model::CpuBind;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const FILE: &str = r#"
name = "one"
accounting = false

[pools.worker]
min = 1
max = 16
idle_timeout = "5m"
cpus = 4
memory = "8GiB"
features = ["avx512", "fast"]
cpu_bind = "core"

[inputs]
ONEAPP_LDAP_ENABLE = "YES"

[slurm]
TaskPluginParam = "Cores"

[partitions.debug]
pools = ["worker"]
MaxTime = "30"
"#;

fn error(text: &str) -> String {
    ClusterFile::parse(text).err().expect("the file is wrong").to_string()
}

fn layered(variables: &[(&str, &str)], local: &Path) -> Result<Config, String> {
    let (name, carried) = ClusterFile::parse(FILE).unwrap().context_variable();
    let context = [(name, carried.as_str())].into_iter().chain(variables.iter().copied());
    Config::layered_with_text(context, local, std::fs::read_to_string(local).ok().as_deref())
        .map_err(|error| error.to_string())
}

#[test]
fn a_file_says_what_it_looks_like() {
    let config = ClusterFile::parse(FILE).unwrap().config;
    let pool = config.pool("worker").unwrap();
    assert_eq!((pool.min, pool.max, pool.cpus), (1, Some(16), Some(4)));
    assert_eq!((pool.memory, pool.cpu_bind), (Some(Size::from_mib(8192)), Some(CpuBind::Core)));
    assert_eq!((pool.idle_timeout, pool.boot_timeout), (Duration::from_secs(300), Duration::from_secs(600)));
    assert_eq!(config.slurm.get("taskpluginparam"), Some("Cores"));
    assert_eq!(config.partitions["debug"].settings.iter().collect::<Vec<_>>(), [("MaxTime", "30")]);
}

#[test]
fn an_empty_file_is_a_cluster_too() {
    assert_eq!(ClusterFile::parse("").unwrap().config, Config::default());
}

#[test]
fn other_spellings_give_the_same_cluster() {
    let typed = format!("\u{feff}{FILE}")
        .replace('\n', "  \r\n")
        .replace("false", "\"No\"")
        .replace("16", "\" 16 \"")
        .replace("\"5m\"", "\"300 S\"")
        .replace("8GiB", "8 g")
        .replace("[\"avx512\", \"fast\"]", "\"avx512, fast\"")
        .replace("\"core\"", "\"Cores\"")
        .replace("\"YES\"", "true")
        .replace("\"30\"", "30");
    assert_eq!(ClusterFile::parse(&typed).unwrap().config, ClusterFile::parse(FILE).unwrap().config);
}

#[test]
fn each_mistake_is_named() {
    for (text, says) in [
        ("[pools.a]\nidle_timout = '1m'", "`pools.a.idle_timout`; the nearest known key is `idle_timeout`"),
        ("[pool.a]", "the nearest known key is `pools`"),
        ("[pools.a]\nmin = 3\nmax = 2", "min (3) is above max (2)"),
        ("[pools.a]\nmin = -1", "`pools.a.min`: \"-1\" is not a whole number"),
        ("[pools.a]\nmemory = 8", "not a size with a unit"),
        ("[pools.a]\nidle_timeout = 300", "not a time with a unit"),
        ("[pools.a]\nmax = 70000", "30000 is the most"),
        ("[pools.a]\nfeatures = ['x=1']", "cannot name a feature"),
        ("[pools.a]\nfeatures = ['b']\n[pools.b]", "partition of pool b"),
        ("[pools.gpu-big]", "cannot name a pool"),
        ("name = 'a b'", "cannot name a cluster"),
        ("[slurm]\nProlog = \"/a\\nSlurmUser=root\"", "line break"),
        ("[slurm]\n'A=1 B' = 2", "not a slurm.conf keyword"),
        ("[slurm]\nMaxJobCount = 1\nmaxjobcount = 2", "set twice"),
        ("[dashboard]\nlisten = '10.0.0.2'", "can reach 10.0.0.2:8817, so it needs a `dashboard.token`"),
        ("[dashboard]\nlisten = 'example.org'", "neither an address"),
        ("[dashboard]\ntoken = 'short'", "at least 16"),
        ("\n\nname =", "line 3"),
        (&"#".repeat(70_000), "larger than 64 KiB"),
        (&format!("name = {}", "[".repeat(10_000)), "recursion limit"),
    ] {
        assert!(error(text).contains(says), "{} does not say {says}", error(text));
    }
}

#[test]
fn the_dashboards_place_may_be_typed_in_many_ways() {
    for (typed, place) in [
        ("9000", "127.0.0.1:9000"),
        (" LocalHost:9000 ", "127.0.0.1:9000"),
        ("::1", "[::1]:8817"),
        ("Off", "off"),
        ("", "127.0.0.1:8817"),
    ] {
        let config = layered(&[("ONEBURST_DASHBOARD_LISTEN", typed)], Path::new("/nonexistent")).unwrap();
        assert_eq!(config.dashboard.place(), place);
    }
}

#[test]
fn a_syntax_error_does_not_quote_a_password() {
    assert!(!error("[inputs]\nONEAPP_LDAP_ADMIN_PASSWORD = \"hunter2").contains("hunter2"));
}

#[test]
fn context_variables_beat_the_carried_file_and_the_local_file_beats_both() {
    let folder = tempfile::tempdir().unwrap();
    let local = folder.path().join("config.toml");
    let variables = [
        ("ONEBURST_POOLS_WORKER_MAX", "20"),
        ("ONEBURST_POOLS_WORKER_MIN", "2"),
        ("ONEBURST_POOLS_BIG_MEM_IDLE_TIMEOUT", "1h"),
        ("ONEBURST_SLURM_TASKPLUGINPARAM", "Threads"),
        ("ONEBURST_PARTITIONS_DEBUG_MAXTIME", "5"),
        ("ONEBURST_NAME", ""),
        ("ONEBURST_ROLE", "controller"),
    ];
    assert_eq!(layered(&variables, &local).unwrap().pool("worker").unwrap().max, Some(20));

    std::fs::write(&local, "[pools.worker]\nmax = 30").unwrap();
    let config = layered(&variables, &local).unwrap();
    let worker = config.pool("worker").unwrap();
    assert_eq!((worker.min, worker.max, worker.cpus), (2, Some(30), Some(4)));
    assert_eq!(config.pool("Big_Mem").unwrap().idle_timeout, Duration::from_secs(3600));
    assert_eq!(config.slurm.iter().collect::<Vec<_>>(), [("TaskPluginParam", "Threads")]);
    assert_eq!(config.partitions["debug"].settings.get("MaxTime"), Some("5"));
    assert_eq!(config.name, "one");
}

#[test]
fn a_misspelt_variable_is_named() {
    let says = |name| layered(&[(name, "1")], Path::new("/nonexistent")).unwrap_err();
    assert!(says("ONEBURST_ACOUNTING").starts_with("the context variable ONEBURST_ACOUNTING: unknown key"));
    assert!(says("ONEBURST_POOLS_WORKER_MAXX").ends_with("the nearest known key is `max`"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_context_value_stays_as_typed(value in "007|\\[a,b\\]|true| 1e3|\\PC*[a-z]") {
        let config = layered(&[("ONEAPP_LDAP_ADMIN_PASSWORD", &value)], Path::new("/nonexistent")).unwrap();
        prop_assert_eq!(&config.inputs["ONEAPP_LDAP_ADMIN_PASSWORD"], &value);
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_with_its_origin(at in 0..FILE.len(), cut in 0..9usize, junk in "\\PC{0,6}") {
        let text = format!("{}{junk}{}", &FILE[..at], &FILE[(at + cut).min(FILE.len())..]);
        if let Err(error) = ClusterFile::parse(&text) {
            prop_assert!(error.to_string().starts_with("the cluster file: "));
        }
    }

    #[test]
    fn a_size_reads_back_from_its_display(mib in 1..1u64 << 30) {
        prop_assert_eq!(Size::from_mib(mib).to_string().parse::<Size>().unwrap().mib(), mib);
    }
}

const TWO_CLOUDS: &str = "[clouds.home]\n[clouds.far]\n[pools.a]\nmin = 2\n[pools.b]\nmax = 3\nclouds = 'far home'\n";

fn clouds_of(config: &Config, pool: &str) -> Vec<String> {
    config.pool(pool).unwrap().clouds.iter().map(ToString::to_string).collect()
}

fn over_two_clouds(local_file: &str) -> Result<Config, String> {
    let (name, carried) = ClusterFile::parse(TWO_CLOUDS).unwrap().context_variable();
    Config::layered_with_text([(name, carried.as_str())], "local".as_ref(), Some(local_file))
        .map_err(|it| it.to_string())
}

#[test]
fn clouds_keep_the_order_of_the_file_and_a_pool_without_max_keeps_its_min() {
    let config = over_two_clouds("[clouds.abroad]").unwrap();
    assert_eq!(clouds_of(&config, "a"), ["home", "far", "abroad"]);
    assert_eq!(clouds_of(&config, "b"), ["far", "home"]);
    assert_eq!(config.pool("a").unwrap().max, Some(2));
}

#[test]
fn a_later_layer_removes_a_pool_or_a_cloud() {
    let config = over_two_clouds("pools.A.remove = 'YES'\nclouds.far.remove = true").unwrap();
    assert_eq!((config.pools.len(), clouds_of(&config, "b")), (1, vec!["home".to_owned()]));
    let stranded = over_two_clouds("pools.b.clouds = 'far'\nclouds.far.remove = true").unwrap_err();
    assert!(stranded.contains("it names the cloud far, and there is no [clouds.far]"), "{stranded}");
}

#[test]
fn a_mistake_about_clouds_is_named() {
    for (mistake, words) in [
        ("[clouds.A]", "pool a has that as its name"),
        ("pools.a.features = ['home']", "or as a feature"),
        ("[clouds.one]", "a feature of every node"),
        ("pools.a.clouds = ['home', 'home']", "has home twice"),
        ("pools.a.in.moon.cpus = 2", "there is no [clouds.moon]"),
        ("clouds.home.endpiont = 'http://a'", "the nearest known key is `endpoint`"),
        ("clouds.home.endpoint = 'https://me:hunter2@one.example'", "give a plain address"),
    ] {
        let said = over_two_clouds(mistake).unwrap_err();
        assert!(said.contains(words) && !said.contains("hunter2"), "{mistake}: {said}");
    }
}
