//! The `penstock` binary.

fn main() -> std::process::ExitCode {
    agent::main(&agent::Registry::default())
}
