//! The `penstock` binary, used as its users use it.

mod avro_client;
mod check;
mod clients;
mod groups;
mod http;
mod http_sink;
mod lifecycle;
mod netcat;
mod routing;
mod rpc;
mod serializers;
mod substitution;
mod support;
mod tls;
mod tools;
mod udp;
mod web;
