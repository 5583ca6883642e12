//! Penstock against Flume 1.11 and its SDK.

pub(super) mod import;
pub(super) mod incident;
pub(super) mod same;
mod sdk;
pub(super) mod tiers;
pub(super) mod wire;
