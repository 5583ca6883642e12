//! The `penstock` binary, used as its users use it.

mod avro_client;
mod check;
mod clients;
mod exec;
mod groups;
mod hdfs;
mod http;
mod http_sink;
#[cfg(feature = "kafka")]
mod kafka;
mod lifecycle;
mod netcat;
mod routing;
mod rpc;
mod serializers;
mod spooldir;
mod substitution;
mod support;
mod syslog;
mod taildir;
mod tls;
mod tools;
mod udp;
mod web;
