//! Sources: where events enter.

mod door;
mod files;
mod generate;
mod http;
mod intake;
mod lines;
mod netcat;
mod netcat_udp;
mod one_way;
pub(crate) mod replay;
mod rpc;
mod syslog;
mod udp;

use std::pin::Pin;

pub(crate) use door::Clients;
pub(crate) use intake::Outlet;
pub use intake::{Accepted, Intake, Refusal};

use crate::Kind;

/// The largest event, body and headers together: 16 MiB.
pub const MAX_EVENT_BYTES: usize = 16 << 20;

/// The gauge of what a source has yet to read.
const BACKLOG_BYTES: &str = "BacklogBytes";

/// A running source. It should end soon after [`Intake::stopping`], once its clients are answered.
pub type Running = Pin<Box<dyn Future<Output = anyhow::Result<()>> + Send>>;

/// Brings events into an agent.
pub trait Source: Send + Sync {
    /// Claims what the source needs, such as a port, and returns the work to be run. It is
    /// called within the agent's `tokio` runtime.
    ///
    /// # Errors
    /// If the source cannot start. The agent then does not. If the work fails or panics later,
    /// this is called again, with back-off.
    fn start(&self, intake: Intake) -> anyhow::Result<Running>;
}

pub(crate) fn kinds() -> Vec<Kind<Box<dyn Source>>> {
    let network = vec![
        rpc::avro_kind(),
        rpc::thrift_kind(),
        http::kind(),
        netcat::kind(),
        netcat_udp::kind(),
    ];
    #[cfg(feature = "kafka")]
    let network = network.into_iter().chain([crate::kafka::source::kind()]).collect();
    let generators = vec![generate::sequence_kind(), generate::stress_kind()];
    [network, files::kinds(), syslog::kinds(), generators].into_iter().flatten().collect()
}
