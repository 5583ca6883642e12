//! The `penstock` binary, used as its users use it.

mod check;
mod http;
mod lifecycle;
mod netcat;
mod rpc;
mod support;
mod tools;
