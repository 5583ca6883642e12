//! Penstock's automation, run as `cargo xtask`.

mod faults;

fn main() {}
