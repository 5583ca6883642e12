use std::fmt;

/// A share of a channel's bounds. A putter that can wait keeps within one, and so leaves the rest
/// to those that cannot: see [`Channel::reserve_within`](crate::Channel::reserve_within).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FillLimit(u8);

impl FillLimit {
    /// This many hundredths of each bound, or `None` above 100.
    pub const fn percent(percent: u8) -> Option<Self> {
        if percent <= 100 { Some(Self(percent)) } else { None }
    }

    /// Whether `used` is within this share of `bound`.
    #[doc(hidden)]
    pub fn allows(self, used: u64, bound: u64) -> bool {
        u128::from(used) * 100 <= u128::from(bound) * u128::from(self.0)
    }
}

impl Default for FillLimit {
    /// 80%.
    fn default() -> Self {
        Self(80)
    }
}

impl fmt::Display for FillLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}
