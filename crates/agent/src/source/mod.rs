//! Sources: where events enter.

mod files;
mod generate;
mod http;
mod intake;
mod json;
mod lines;
mod netcat;
mod rpc;

use std::pin::Pin;

pub use intake::{Accepted, Intake, Refusal};
pub(crate) use intake::{Clients, Outlet};

use crate::Kind;

/// The largest event, body and headers together: 16 MiB.
pub const MAX_EVENT_BYTES: usize = 16 << 20;

/// A running source. It should end soon after [`Intake::stopping`], once its clients are answered.
pub type Running = Pin<Box<dyn Future<Output = anyhow::Result<()>> + Send>>;

/// Brings events into an agent.
pub trait Source: Send + Sync {
    /// Claims what the source needs, such as a port, and returns the work to be run. It is
    /// called within the agent's `tokio` runtime.
    ///
    /// # Errors
    /// If the source cannot start. The agent then does not.
    fn start(&self, intake: Intake) -> anyhow::Result<Running>;
}

pub(crate) fn kinds() -> Vec<Kind<Box<dyn Source>>> {
    let network = vec![rpc::avro_kind(), rpc::thrift_kind(), netcat::kind(), http::kind()];
    let generators = vec![generate::sequence_kind(), generate::stress_kind()];
    [network, files::kinds(), generators].into_iter().flatten().collect()
}
