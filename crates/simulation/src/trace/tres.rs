//! Slurm's lists of resources, such as `cpu=4,mem=1.50G,node=1,gres/gpu:a100=1`.

fn entries(list: &str) -> impl Iterator<Item = (&str, &str)> {
    list.split(',').filter_map(|entry| entry.split_once('='))
}

fn value<'a>(list: &'a str, name: &str) -> Option<&'a str> {
    entries(list).find(|(key, _)| *key == name).map(|(_, value)| value)
}

pub fn cpus(list: &str) -> Option<u32> {
    count(value(list, "cpu")?)
}

pub fn nodes(list: &str) -> Option<u32> {
    count(value(list, "node")?)
}

pub fn memory_mib(list: &str) -> Option<u64> {
    scaled(value(list, "mem")?, "MGT")
}

/// A site may track the total, each type, or both.
pub fn gpus(list: &str) -> Option<u32> {
    let of_each_type =
        entries(list).filter(|(key, _)| key.starts_with("gres/gpu:")).filter_map(|(_, gpus)| count(gpus));
    value(list, "gres/gpu").and_then(count).or(of_each_type.reduce(u32::saturating_add))
}

/// A number over 0. Slurm shortens 2,048 to `2K`.
pub fn count(text: &str) -> Option<u32> {
    scaled(text, " KM").and_then(|number| number.try_into().ok()).filter(|number| *number > 0)
}

/// Each of the `units` is 1,024 times the one before, and the first is also that of a plain number.
fn scaled(text: &str, units: &str) -> Option<u64> {
    let power = text.chars().last().and_then(|unit| units.find(unit.to_ascii_uppercase()));
    let number: f64 = text[..text.len() - usize::from(power.is_some())].parse().ok()?;
    Some((number * 1024_f64.powi(power.unwrap_or(0) as i32)).round() as u64)
}
