//! The kinds of value that a setting can have.

use std::path::PathBuf;
use std::time::Duration;

/// A type that a setting's text can be read as.
pub trait Value: Sized {
    /// Reads the text.
    ///
    /// # Errors
    /// What was expected, to follow "expected" in the message.
    fn parse(text: &str) -> Result<Self, String>;
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }
}

impl Value for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        match text {
            _ if text.contains(char::is_control) => {
                Err("a path with no control characters; write a backslash as `\\\\`".into())
            }
            _ if text == "~" || text.starts_with("~/") => {
                Err("a full path: `~` is not expanded".into())
            }
            _ if text.starts_with(['"', '\'']) => Err("a path without quotes".into()),
            _ => Ok(text.into()),
        }
    }
}

/// Paths with commas between them.
impl Value for Vec<PathBuf> {
    fn parse(text: &str) -> Result<Self, String> {
        let paths = text.split(',').map(str::trim).filter(|path| !path.is_empty());
        let paths: Self = paths.map(PathBuf::parse).collect::<Result<_, _>>()?;
        if paths.is_empty() { Err("at least one path".into()) } else { Ok(paths) }
    }
}

/// Names with blanks between them. Repeats collapse.
impl Value for Vec<String> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains([',', ';']) {
            return Err("names with spaces between them, not commas or semicolons".into());
        }
        if text.contains(['"', '\'']) {
            return Err("names without quotes".into());
        }
        let mut seen = std::collections::HashSet::new();
        let names: Self =
            text.split_whitespace().filter(|name| seen.insert(*name)).map(String::from).collect();
        match names.iter().any(|name| name.contains('.') || name.starts_with('#')) {
            true => Err("names without dots, with spaces between them".into()),
            false => Ok(names),
        }
    }
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        text.to_lowercase().parse().map_err(|_| "`true` or `false`".into())
    }
}

macro_rules! whole_numbers {
    ($($type:ty: $expected:literal),*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Result<Self, String> {
                text.parse().map_err(|_| $expected.into())
            }
        }
    )*};
}

whole_numbers!(
    u16: "a whole number from 0 to 65535",
    u32: "a whole number from 0 to 4294967295",
    u64: "a whole number, zero or more",
    usize: "a whole number, zero or more",
    i64: "a whole number"
);

impl Value for f64 {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
            .ok()
            .filter(|number: &Self| number.is_finite())
            .ok_or_else(|| "a number, such as `0.5`".into())
    }
}

/// A number with an optional unit, in multiples of the smallest unit. A bare number is whole,
/// so that `1.500` is never misread.
fn with_unit(text: &str, bare: u64, units: &[(&str, u64)]) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    if unit.is_empty() {
        return number.parse::<u64>().ok()?.checked_mul(bare);
    }
    let (_, scale) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit))?;
    let amount = number.trim_end().parse::<f64>().ok()? * *scale as f64;
    (0.0..u64::MAX as f64).contains(&amount).then_some(amount.round() as u64)
}

/// A size: a number of bytes, or one with a unit such as `64MiB` or `2GB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByteSize(pub u64);

impl Value for ByteSize {
    fn parse(text: &str) -> Result<Self, String> {
        #[rustfmt::skip]
        const UNITS: [(&str, u64); 13] = [
            ("B", 1),
            ("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30), ("TiB", 1 << 40),
            ("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30), ("T", 1 << 40),
            ("KB", 1_000), ("MB", 1_000_000), ("GB", 1_000_000_000), ("TB", 1_000_000_000_000),
        ];
        with_unit(text, 1, &UNITS)
            .map(Self)
            .ok_or_else(|| "a size, such as `1048576` or `64MiB`".into())
    }
}

fn time(text: &str, bare_millis: u64) -> Option<Duration> {
    const UNITS: [(&str, u64); 7] = [
        ("ms", 1),
        ("s", 1000),
        ("sec", 1000),
        ("m", 60_000),
        ("min", 60_000),
        ("h", 3_600_000),
        ("d", 86_400_000),
    ];
    // A century is as good as for ever, and can be added to any clock.
    const LONGEST: u64 = 100 * 365 * 86_400_000;
    with_unit(text, bare_millis, &UNITS).map(|millis| Duration::from_millis(millis.min(LONGEST)))
}

/// A time: a number of seconds, or one with a unit such as `250ms` or `5min`.
impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        time(text, 1000).ok_or_else(|| "a time, such as `30` (seconds), `250ms` or `5min`".into())
    }
}

/// A time whose bare number is milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Millis(pub Duration);

impl Value for Millis {
    fn parse(text: &str) -> Result<Self, String> {
        time(text, 1)
            .map(Self)
            .ok_or_else(|| "a time, such as `250` (milliseconds) or `20s`".into())
    }
}
