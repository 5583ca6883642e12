//! The `penstock` binary, used as its users use it.

mod at_rest;
mod check;
mod files;
mod hdfs;
mod http;
mod import;
#[cfg(feature = "kafka")]
mod kafka;
mod lifecycle;
mod netcat;
mod rpc;
mod substitution;
mod support;
mod tools;
